//! What a relay needs of a [`Connector`] besides: to connect for a client of its own, and to make the usual
//! dial on its own thread, which spares each connection two hand-overs between threads.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use tokio::time::Instant;
use zklb_balance::HangUpDetector;
use zklb_net::sys::Transport;
use zklb_registry::Address;

use super::{Connector, StreamGuard};
use crate::builder::Builder;
use crate::discovery::filter::{Mode, Preamble};
use crate::error::ConnectError;
use crate::placement::claim::Claim;
pub use crate::placement::direct::Proposal;

// For the listener of `zklb-sidecar`.
#[doc(hidden)]
impl Connector {
    /// Of the servers in ZooKeeper, it uses those that it `may_dial`. Its own dials of plain servers begin with
    /// any `preamble`, ahead of TLS.
    pub fn filtered(
        settings: Builder,
        may_dial: impl Fn(&Address) -> bool + Send + Sync + 'static,
        preamble: Option<Preamble>,
    ) -> Self {
        Self::start(settings, Mode::Streams { may_dial: Box::new(may_dial), preamble })
    }

    /// Like [`Self::connect`], for the connection from `source` to `destination`. Its key is the IP address of
    /// `source`. Returns the stream's guard, its transport and the bytes already read from the server.
    pub async fn connect_for(
        &self,
        source: SocketAddr,
        destination: SocketAddr,
    ) -> Result<(StreamGuard, Transport, Bytes), ConnectError> {
        let (claim, transport, greeting) = self.open(source, destination, key(source)).await?;
        Ok((self.guard(claim, None, &greeting), transport, greeting))
    }

    /// The first choice for a connection from `source`, if that takes no waiting for a count, a name or a
    /// handshake. Failing this, or if its dial fails, [`Self::connect_for`] does all that it takes.
    pub fn propose(&self, source: SocketAddr) -> Option<Proposal> {
        self.placer.propose(|| key(source))
    }

    /// The dial of a proposal has succeeded.
    pub fn connected(&self, proposal: Proposal) -> StreamGuard {
        self.guard(self.placer.connected(proposal), None, &[])
    }

    /// The dial of a proposal has failed or, with no `error`, is late.
    pub fn failed(&self, proposal: Proposal, error: Option<io::Error>) {
        self.placer.failed(proposal, error);
    }

    /// The name of its service, or nothing for a fixed list of servers.
    pub fn service(&self) -> &str {
        self.placer.discovery().service()
    }

    /// Waits until it knows the servers and the live settings.
    pub async fn informed(&self) {
        self.placer.discovery().source().informed().await;
        drop(self.placer.discovery().current());
    }

    /// Takes on a stream that another process has opened to this [server](StreamGuard::server).
    pub fn adopt(&self, server: Address, is_plain: bool) -> StreamGuard {
        let life = self.liveness.of(&server);
        let claim = Claim::adopt(&self.placer.discovery().roster, server, is_plain);
        let mut guard = StreamGuard::new(claim, None, life, self.placer.clone());
        guard.opening = HangUpDetector::finished(Instant::now().into());
        guard
    }

    /// Waits until the streams of a server have been [cut](StreamGuard::is_cut), or the
    /// [keepalive trigger](StreamGuard::keepalive_trigger) about them has changed.
    pub async fn any_cut(&self) {
        self.liveness.any_news.notified().await;
    }

    /// Ends the ZooKeeper session in the background.
    pub fn begin_close(&self) {
        self.placer.discovery().source().begin_close();
    }
}

fn key(source: SocketAddr) -> Arc<[u8]> {
    source.ip().to_canonical().to_string().as_bytes().into()
}
