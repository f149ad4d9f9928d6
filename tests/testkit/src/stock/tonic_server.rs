//! A stock tonic server, with the methods of `tests/grpc/server.py` and one for load.

use std::convert::Infallible;
use std::error::Error;
use std::future::ready;

use futures_util::{Stream, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::body::Body;
use tonic::codegen::http;
use tonic::server::Grpc;
use tonic::transport::Server;
use tonic::transport::server::{Connected, TcpConnectInfo};
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

/// Serves the connections of `incoming`, which listens on `port`, with no graceful shutdown of its own.
///
/// `Unary` and `Stream` answer each message with the port and the peer's address. `Fill` answers a number with
/// that many bytes.
pub async fn serve_tonic<S, E>(port: u16, incoming: impl Stream<Item = Result<S, E>>)
where
    S: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
    E: Error + Send + Sync + 'static,
{
    let service = service_fn(move |request| route(port, request));
    Server::builder().serve_with_incoming(service, incoming).await.unwrap();
}

/// Answers one call of those methods.
pub async fn route(
    port: u16,
    request: http::Request<Body>,
) -> Result<http::Response<Body>, Infallible> {
    let peer = request.extensions().get().and_then(TcpConnectInfo::remote_addr).unwrap();
    let answer = move || format!("{port} {peer}");
    let mut grpc = Grpc::new(ProstCodec::<String, String>::default());
    Ok(match request.uri().path() {
        "/test.Where/Unary" => {
            grpc.unary(service_fn(|_| ready(Ok(Response::new(answer())))), request).await
        }
        "/test.Where/Stream" => {
            let stream = |call: Request<Streaming<String>>| {
                ready(Ok(Response::new(call.into_inner().map_ok(move |_| answer()))))
            };
            grpc.streaming(service_fn(stream), request).await
        }
        "/test.Load/Fill" => {
            let fill = |call: Request<String>| {
                ready(Ok(Response::new("x".repeat(call.get_ref().parse().unwrap()))))
            };
            grpc.unary(service_fn(fill), request).await
        }
        path => Status::unimplemented(path).into_http(),
    })
}
