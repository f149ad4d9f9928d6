//! A small read-only HTTP server, whose clients cannot use up its process's descriptors.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

/// A connection beyond this many closes the oldest, so that idle connections cannot keep a health check waiting.
const MAX_CONNECTIONS: usize = 16;
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 64 * 1024;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// The content security policy: nothing may load from elsewhere, and no string may become markup.
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    connect-src 'self'; img-src data:; require-trusted-types-for 'script'";

pub(crate) type Response = hyper::Response<Full<Bytes>>;

pub(crate) fn respond(kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    response.headers_mut().extend(headers);
    response
}

pub(crate) fn plain_text(status: StatusCode, line: &str) -> Response {
    let mut response = respond("text/plain; charset=utf-8", format!("{line}\n"));
    *response.status_mut() = status;
    response
}

/// Answers each GET and HEAD with `route`. A connection carries one request.
pub(crate) async fn serve(
    listener: TcpListener,
    route: impl Fn(&Uri) -> Response + Send + Sync + 'static,
) -> Infallible {
    let route = Arc::new(route);
    let mut connections = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            // The oldest is closed only after this wait, within which a burst of ordinary requests ends by itself.
            let _ = timeout(ACCEPT_PAUSE, oldest).await;
        }
        connections.push_back(AbortOnDropHandle::new(tokio::spawn(answer(stream, route.clone()))));
    }
}

async fn answer(stream: TcpStream, route: Arc<impl Fn(&Uri) -> Response>) {
    let service = service_fn(|request: Request<Incoming>| {
        let response = if matches!(*request.method(), Method::GET | Method::HEAD) {
            route(request.uri())
        } else {
            let mut refusal =
                plain_text(StatusCode::METHOD_NOT_ALLOWED, "this server is read-only");
            refusal.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
            refusal
        };
        async { Ok::<_, Infallible>(response) }
    });
    let exchange = (http1::Builder::new().keep_alive(false).half_close(true))
        .max_buf_size(MAX_HEAD)
        .serve_connection(TokioIo::new(stream), service);
    let _ = timeout(EXCHANGE_TIMEOUT, exchange).await;
}
