//! `--admin`, and listening for HTTP.

use std::convert::Infallible;
use std::fmt::Display;
use std::net::SocketAddr;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;
use zklb_log::info;
use zklb_net::sys::{self, Traffic};

use crate::flags::listening_address;
use crate::process::access_log;

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct AdminFlags {
    /// Serve /metrics, /healthz and /readyz here: 9090 for loopback, or :9090 for every address
    #[arg(long, env = "ZKLB_ADMIN", value_name = "ADDR", value_parser = listening_address)]
    pub(crate) admin: Option<SocketAddr>,
}

/// The admin port, if one was asked for. It is bound first, so that a clash stops a command before
/// the command has done anything.
pub(crate) struct Admin(pub(crate) TcpListener);

impl AdminFlags {
    pub(crate) async fn bind(&self) -> anyhow::Result<Option<Admin>> {
        let Some(address) = self.admin else { return Ok(None) };
        Ok(Some(Admin(listen(address, "--admin").await?)))
    }
}

impl Admin {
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
        let other = monitor.clone();
        let admin = zklb_web::admin(
            self.0,
            move || metrics(&monitor) + &process_metrics(),
            move || ready(&other),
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

pub(crate) async fn listen(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let listener = sys::listen(address, Traffic::Bytes).await;
    listener.with_context(|| format!("cannot listen on {address} for {flag}"))
}
