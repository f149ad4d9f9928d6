//! The admin port, which serves metrics, liveness and readiness over HTTP.

use std::convert::Infallible;
use std::fmt::Display;
use std::net::SocketAddr;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use zklb_log::info;
use zklb_net::sys::{self, Traffic};

use crate::process::access_log;

/// A bound admin port. A command binds it first, so that a port in use stops the command before it has done anything.
pub(crate) struct Admin(pub(crate) TcpListener);

impl Admin {
    pub(crate) async fn bind(address: Option<SocketAddr>) -> anyhow::Result<Option<Self>> {
        let Some(address) = address else { return Ok(None) };
        Ok(Some(Self(listen(address, "--admin").await?)))
    }

    /// Serves until the handle is dropped.
    pub(crate) fn serve<M: Clone + Send + Sync + 'static, E: Display + 'static>(
        self,
        monitor: M,
        metrics: fn(&M) -> String,
        ready: fn(&M) -> Result<(), E>,
    ) -> AbortOnDropHandle<Infallible> {
        if let Ok(address) = self.0.local_addr() {
            info!("metrics at http://{address}/metrics");
        }
        let for_readiness = monitor.clone();
        let admin = zklb_web::admin(
            self.0,
            move || metrics(&monitor) + &process_metrics(),
            move || ready(&for_readiness),
        );
        AbortOnDropHandle::new(tokio::spawn(admin))
    }
}

fn process_metrics() -> String {
    format!(
        "# HELP zklb_access_log_dropped_total Lines of the access log that could not be written.\n\
         # TYPE zklb_access_log_dropped_total counter\n\
         zklb_access_log_dropped_total {}\n\
         # HELP zklb_build_info The version of zklb.\n\
         # TYPE zklb_build_info gauge\n\
         zklb_build_info{{version=\"{}\"}} 1\n",
        access_log::dropped(),
        env!("CARGO_PKG_VERSION"),
    )
}

/// Binds a port for HTTP. An error names the `flag` that has set the address.
pub(crate) async fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let listener = sys::listen(address, Traffic::Bytes).await;
    listener.with_context(|| format!("cannot listen on {address} for {flag}"))
}
