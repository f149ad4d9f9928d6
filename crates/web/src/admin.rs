//! The admin port: the metrics, liveness and readiness of one process.

use std::convert::Infallible;
use std::fmt::Display;

use hyper::StatusCode;
use tokio::net::TcpListener;

use crate::http::{self, Response, plain_text, respond};

pub(crate) const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Serves `/metrics`, `/healthz` and `/readyz` until it is dropped. `metrics` gives Prometheus's text
/// format, and an error of `ready` is the body of a 503.
pub async fn admin<E: Display>(
    listener: TcpListener,
    metrics: impl Fn() -> String + Send + Sync + 'static,
    ready: impl Fn() -> Result<(), E> + Send + Sync + 'static,
) -> Infallible {
    http::serve(listener, move |uri| match uri.path() {
        "/metrics" => respond(METRICS_TYPE, metrics()),
        "/healthz" => plain_text(StatusCode::OK, "ok"),
        "/readyz" => readiness(ready()),
        _ => plain_text(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
    })
    .await
}

pub(crate) fn readiness(ready: Result<(), impl Display>) -> Response {
    match ready {
        Ok(()) => plain_text(StatusCode::OK, "ok"),
        Err(why) => plain_text(StatusCode::SERVICE_UNAVAILABLE, &why.to_string()),
    }
}
