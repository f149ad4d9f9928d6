//! Checks by HTTP/1.1, by HTTP/2 without TLS, and by gRPC's
//! [health checking protocol](https://github.com/grpc/grpc/blob/master/doc/health-checking.md).

use bytes::Bytes;
use h2::RecvStream;
use http::header::{CONNECTION, CONTENT_TYPE, HOST, TE, USER_AGENT};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use zklb_registry::Address;

use super::error::ProbeError;

const AGENT: &str = "zklb-check";
const LARGEST_PAGE: usize = 8 << 20;
const HEALTH_METHOD: &str = "/grpc.health.v1.Health/Check";
/// A message with no fields, which asks about the server as a whole.
const WHOLE_SERVER: &[u8] = &[0; 5];
/// The field `status` of the answer, with the values SERVING and NOT_SERVING.
const SERVING: &[u8] = b"\x08\x01";
const NOT_SERVING: &[u8] = b"\x08\x02";
/// What comes before a message: a flag and its length.
const PREFIX: usize = 5;
const GRPC_OK: &[u8] = b"0";
const GRPC_UNAVAILABLE: &[u8] = b"14";

#[derive(Clone, Copy)]
pub(super) enum Version {
    Http1,
    Http2,
}

/// A path that is meant for health checks must answer with a status from 200 to 399.
pub(super) fn require_success(status: StatusCode) -> Result<(), ProbeError> {
    if status.is_success() || status.is_redirection() { Ok(()) } else { Err(wrong(status)) }
}

/// Of any other path, every answer shows that the program runs, except one that says that it cannot serve.
pub(super) fn require_available(status: StatusCode) -> Result<(), ProbeError> {
    if matches!(status.as_u16(), 502..=504) { Err(wrong(status)) } else { Ok(()) }
}

fn wrong(status: StatusCode) -> ProbeError {
    ProbeError::Wrong(format!("it answers the check with HTTP status {}", status.as_u16()))
}

/// The status of a GET of `path` from `server`.
pub(super) async fn get(
    stream: TcpStream,
    version: Version,
    server: &Address,
    path: &str,
) -> Result<StatusCode, ProbeError> {
    match version {
        Version::Http1 => {
            get_by_http1(stream, server, path, async |response| Ok(response.status())).await
        }
        Version::Http2 => {
            let request = http2_request(Method::GET, server, path);
            call_by_http2(stream, request, None, async |response| Ok(response.status())).await
        }
    }
}

/// A server that lacks the health service passes, as does one that wants credentials for it.
pub(super) async fn check_grpc(stream: TcpStream, server: &Address) -> Result<(), ProbeError> {
    let request = http2_request(Method::POST, server, HEALTH_METHOD);
    let request = request.header(CONTENT_TYPE, "application/grpc").header(TE, "trailers");
    let read = async |response: Response<RecvStream>| {
        let (head, mut body) = response.into_parts();
        let mut message = Vec::new();
        while head.status.is_success()
            && let Some(chunk) = body.data().await
        {
            message.extend(chunk?);
            // A true answer has 7 bytes.
            if message.len() > 1024 {
                return Ok((head.status, None, message));
            }
        }
        let status_in = |headers: &HeaderMap| headers.get("grpc-status").cloned();
        let status = match status_in(&head.headers) {
            None if head.status.is_success() => body.trailers().await?.as_ref().and_then(status_in),
            status => status,
        };
        Ok((head.status, status, message))
    };
    let (http_status, status, message) =
        call_by_http2(stream, request, Some(WHOLE_SERVER), read).await?;
    require_available(http_status)?;
    match (status.as_ref().map(|it| it.as_bytes()), message.get(PREFIX..).unwrap_or_default()) {
        (Some(GRPC_OK), answer) if answer.starts_with(SERVING) => Ok(()),
        (Some(GRPC_OK), answer) if answer.starts_with(NOT_SERVING) => Err(ProbeError::NotServing),
        (Some(GRPC_OK), _) => {
            Err(ProbeError::Wrong("its gRPC health service does not say SERVING".into()))
        }
        (Some(GRPC_UNAVAILABLE), _) => {
            Err(ProbeError::Wrong("it answers the check with UNAVAILABLE".into()))
        }
        _ => Ok(()),
    }
}

/// The body of a GET of `path` from `server`, by HTTP/1.1.
pub(super) async fn fetch(
    stream: TcpStream,
    server: &Address,
    path: &str,
) -> Result<Bytes, ProbeError> {
    let read = async |response: Response<Incoming>| {
        if !response.status().is_success() {
            return Err(ProbeError::Wrong(format!(
                "it answers with HTTP status {}",
                response.status().as_u16()
            )));
        }
        let body = Limited::new(response.into_body(), LARGEST_PAGE).collect().await;
        body.map(|it| it.to_bytes()).map_err(|error| ProbeError::Wrong(error.to_string()))
    };
    get_by_http1(stream, server, path, read).await
}

async fn get_by_http1<T, Reading: Future<Output = Result<T, ProbeError>>>(
    stream: TcpStream,
    server: &Address,
    path: &str,
    read: impl FnOnce(Response<Incoming>) -> Reading,
) -> Result<T, ProbeError> {
    let request = Request::get(path).header(HOST, server.to_string()).header(USER_AGENT, AGENT);
    let request =
        request.header(CONNECTION, "close").body(Empty::<Bytes>::new()).map_err(unsendable)?;
    let explain = |error: hyper::Error| match error.is_parse() {
        true => ProbeError::Foreign("HTTP/1.1"),
        false => ProbeError::HungUp,
    };
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(explain)?;
    let call = async move { read(sender.send_request(request).await.map_err(explain)?).await };
    tokio::join!(call, connection).0
}

fn http2_request(method: Method, server: &Address, path: &str) -> http::request::Builder {
    Request::builder()
        .method(method)
        .uri(format!("http://{server}{path}"))
        .header(USER_AGENT, AGENT)
}

/// Makes one call, whose response goes to `read`. The connection then closes in order.
async fn call_by_http2<T, Reading: Future<Output = Result<T, h2::Error>>>(
    stream: TcpStream,
    request: http::request::Builder,
    body: Option<&'static [u8]>,
    read: impl FnOnce(Response<RecvStream>) -> Reading,
) -> Result<T, ProbeError> {
    let request = request.body(()).map_err(unsendable)?;
    let exchange = async {
        let (client, connection) = h2::client::handshake(stream).await?;
        let call = async {
            let (response, mut sender) =
                client.ready().await?.send_request(request, body.is_none())?;
            if let Some(body) = body {
                sender.send_data(Bytes::from_static(body), true)?;
            }
            read(response.await?).await
        };
        tokio::join!(call, connection).0
    };
    exchange.await.map_err(|error| match error.reason() {
        Some(reason) if error.is_remote() => {
            ProbeError::Wrong(format!("it ends the check's call with {reason:?}"))
        }
        _ => ProbeError::Foreign("HTTP/2"),
    })
}

fn unsendable(error: http::Error) -> ProbeError {
    ProbeError::Wrong(format!("no request can be made to it: {error}"))
}
