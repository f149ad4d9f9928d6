//! Sockets whose bytes this crate never sees, such as those of a Python program.

use zklb_net::sys::Transport;

use super::Connector;
use super::guard::StreamGuard;
use crate::builder::Builder;
use crate::discovery::filter::Mode;
use crate::error::ConnectError;

/// A [`Connector`] that gives its connections away. It uses plain servers only, since a forwarder's welcome can come
/// with bytes that the socket would then lack.
#[derive(Clone, Debug)]
pub struct SocketConnector(Connector);

impl SocketConnector {
    /// Starts following ZooKeeper in the background. Needs a tokio runtime.
    pub fn new(settings: Builder) -> Self {
        let allows_loss = false;
        Self(Connector::start(settings, Mode::Sockets, allows_loss))
    }

    /// As [`Connector::with_key`].
    #[must_use]
    pub fn with_key(&self, key: impl AsRef<[u8]>) -> Self {
        Self(self.0.with_key(key))
    }

    /// As [`Connector::connect`]. The connection counts in later picks until its guard is dropped.
    pub async fn connect(&self) -> Result<(StreamGuard, Transport), ConnectError> {
        let (claim, transport, _) = self.0.open_own().await?;
        let mut guard = self.0.guard(claim, None);
        // Nobody will report the connection's end, so it cannot show that its server still runs.
        guard.leave_open_streams();
        Ok((guard, transport))
    }

    /// Ends the ZooKeeper session and saves any cache file.
    pub async fn close(&self) {
        self.0.close().await;
    }
}
