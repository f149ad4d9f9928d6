//! An axum server for HTTP and gRPC that is balanced with no sidecar. Start several, and then `tonic-client`.
//!
//! ```text
//! cargo run --bin axum-server
//! ```
//!
//! `axum::serve(acceptor, app)` would do for placing connections. This loop also sheds them: a stream that is asked
//! to leave gets a GOAWAY, so its client finishes its calls and connects again, to a less loaded server.

use std::env;
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use zklb_server::{Acceptor, Server, Service, Stream, stop_signal};

const FIRST_REQUEST_WITHIN: Duration = Duration::from_secs(5);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let zk = env::var("ZKLB_ZK").unwrap_or("127.0.0.1:2181".into());
    let mut acceptor =
        Acceptor::bind(Server::builder().register(Service::new(&zk, "api")?), 0).await?;
    acceptor.stop_on(stop_signal()?);
    println!("serving on {}", acceptor.local_addr());

    let (_, grpc_health) = tonic_health::server::health_reporter();
    let app = Routes::new(grpc_health).into_axum_router().route("/", get("hello\n"));
    while let Some(stream) = acceptor.accept().await {
        tokio::spawn(serve(stream, app.clone()));
    }
    Ok(())
}

async fn serve(stream: Stream, app: Router) {
    let first_request = CancellationToken::new();
    let asked_to_leave = stream.asked_to_leave();
    // Before a connection's first request, hyper's graceful shutdown hangs up with no GOAWAY and fails that request.
    let time_to_leave = async {
        asked_to_leave.await;
        let _ = timeout(FIRST_REQUEST_WITHIN, first_request.cancelled()).await;
    };
    let app = TowerToHyperService::new(app);
    let service = service_fn(|request| {
        first_request.cancel();
        app.call(request)
    });
    let http = auto::Builder::new(TokioExecutor::new());
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = time_to_leave => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
