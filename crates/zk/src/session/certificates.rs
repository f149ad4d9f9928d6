//! Reading the TLS files again before each attempt to reconnect, so that renewed certificates are picked up.

use tokio::task::spawn_blocking;
use zklb_log::warn;
use zklb_net::tls::{ClientTls, TlsError};

/// Reloads the files, and warns once of each fault.
#[derive(Default)]
pub(super) struct Reloader {
    reported: Option<TlsError>,
}

impl Reloader {
    /// If the files cannot be used, `tls` keeps what they last held.
    pub(super) async fn reload(&mut self, tls: ClientTls) {
        let fault = spawn_blocking(move || tls.reload().err()).await.unwrap_or_default();
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.reported) {
            warn!("keeping the TLS files for ZooKeeper as they were: {fault}");
        }
        self.reported = fault;
    }
}
