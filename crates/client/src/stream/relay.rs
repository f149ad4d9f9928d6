//! Balancing connections that the caller relays by itself, as the listener of `zklb-sidecar` does.
//!
//! A relay connects on behalf of its own clients, and runs outside tokio. So it can make the usual dial on its own
//! thread, which spares each connection two hand-overs between threads, and it gets a [`StreamGuard`] in place of a
//! [`Stream`](crate::Stream). This module follows the needs of the listener and of the module for Python, and may
//! change with any release.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use zklb_balance::{HangUpDetector, Offer, Pick, Recollection, StreamEvent};
use zklb_net::sys::Transport;
use zklb_protocols::Urgency;
use zklb_registry::{Address, Entry, Registry};
use zklb_wire::Origin;

use super::Connector;
pub use super::guard::StreamGuard;
pub use super::sockets::SocketConnector;
use crate::builder::Builder;
use crate::discovery::filter::Mode;
pub use crate::discovery::filter::{MayDial, Preamble};
use crate::error::ConnectError;
use crate::monitor::Monitor;
use crate::placement::claim::Claim;
use crate::placement::dial::Placed;
pub use crate::placement::direct::Proposal;
pub use crate::placement::early_data::EarlyData;

/// What a relay adds to the settings of a client.
pub struct Options {
    /// The address that it takes connections on, which is published for operators.
    pub listen: SocketAddr,
    /// Of the servers in ZooKeeper, it uses only those for which this is true.
    pub may_dial: MayDial,
    /// What the connector's own dials of plain servers begin with, ahead of TLS.
    pub preamble: Option<Preamble>,
    /// Whether its streams will be [followed](StreamGuard::follow), so that observers can ask for moves.
    pub moves_streams: bool,
    /// Whether a move for balance may lose something, though the observer has not said so.
    pub allows_loss: bool,
    /// Whether its streams may go to a database's primary and to its replicas alike.
    pub mixes_roles: bool,
}

/// A [`Connector`] for a relay.
#[derive(Clone, Debug)]
pub struct RelayConnector(Connector);

impl RelayConnector {
    /// Starts following ZooKeeper in the background. Needs a tokio runtime.
    pub fn new(mut settings: Builder, options: Options) -> Self {
        let Options { listen, may_dial, preamble, moves_streams, allows_loss, mixes_roles } =
            options;
        settings.ports.listen = Some(listen);
        let mode = Mode::Streams { may_dial, preamble, keeps_spares: true };
        let connector = Connector::start(settings, mode, allows_loss);
        if moves_streams {
            connector.moves.start(&connector.placer, mixes_roles);
        }
        Self(connector)
    }

    /// Its metrics and readiness, in which a stream is a session.
    pub fn monitor(&self) -> Monitor {
        self.0.monitor()
    }

    /// The servers that it knows of.
    pub fn servers(&self) -> impl Iterator<Item = Address> {
        self.0.streams_by_server().into_iter().map(|(server, _)| server)
    }

    /// Like [`Connector::connect`], for the connection from `source` to `destination`. Its key is the IP address of
    /// `source`. Returns the stream's guard, its transport and the bytes already read from the server.
    ///
    /// What is offered to `early` meanwhile may be sent ahead of a forwarder's welcome.
    pub async fn connect_for(
        &self,
        source: SocketAddr,
        destination: SocketAddr,
        early: Option<Arc<EarlyData>>,
    ) -> Result<(StreamGuard, Transport, Bytes), ConnectError> {
        let opening = self.0.open(source, destination, key(source), early.clone());
        let (claim, transport, greeting) = opening.await?;
        let mut guard = self.0.guard(claim, None);
        if let Some(at) = early.and_then(|it| it.sent_at()) {
            guard.note(StreamEvent::Sent, at);
        }
        guard.note_greeting(&greeting);
        Ok((guard, transport, greeting))
    }

    /// Whether it is worth reading a client's first bytes while [`Self::connect_for`] is at work.
    pub fn wants_early_data(&self) -> bool {
        self.0.placer.dialer.has_spares()
    }

    /// Like [`Self::connect_for`], but it dials each plain server once at most, and none of those that are `excluded`.
    pub async fn try_connect(
        &self,
        origin: Origin,
        excluded: &[Address],
    ) -> Result<(StreamGuard, Transport), ConnectError> {
        let exclude =
            |pick: Pick<_>, server: &Address| pick.leaving(server.clone(), Offer::ANYWHERE);
        let pick = excluded.iter().fold(Pick::new(key(origin.source)), exclude);
        let Placed { link, claim, .. } = self.0.placer.place_once(origin, pick).await?;
        Ok((self.0.guard(claim, None), link.into_parts().0))
    }

    /// Calls `choose` with the records of the servers that it could use, at first and whenever the list has changed.
    /// New streams go only to the servers that `choose` returns. It also calls it at least once every `period`.
    pub async fn keep_choosing(
        &self,
        period: Duration,
        mut choose: impl FnMut(&[&Entry]) -> BTreeSet<Address>,
        mut has_chosen: impl FnMut(),
    ) -> std::convert::Infallible {
        let discovery = self.0.placer.discovery();
        let mut changes = discovery.source().list_changes();
        let mut chosen = None;
        self.informed().await;
        loop {
            let snapshot = discovery.source().snapshot();
            let usable = snapshot.entries().iter().filter(|entry| discovery.may_use(entry));
            let servers = choose(&Vec::from_iter(usable));
            if chosen.as_ref() != Some(&servers) {
                discovery.restrict_to(chosen.insert(servers).clone());
                self.0.moves.reconsider();
            }
            has_chosen();
            let _ = tokio::time::timeout(period, changes.next()).await;
        }
    }

    /// How long a connection may wait for a server.
    pub fn connect_timeout(&self) -> Duration {
        self.0.placer.connect_timeout()
    }

    /// Its service in ZooKeeper, unless it has a fixed list.
    pub fn registry(&self) -> Option<&Registry> {
        self.0.placer.discovery().source().registry()
    }

    /// The first choice for a connection from `source`, if that takes no waiting for a count, a name or a
    /// handshake. Failing this, or if its dial fails, [`Self::connect_for`] does all that it takes.
    pub fn propose(&self, source: SocketAddr) -> Option<Proposal> {
        self.0.placer.propose(|| key(source))
    }

    /// The dial of a proposal has succeeded.
    pub fn connected(&self, proposal: Proposal) -> StreamGuard {
        self.0.guard(self.0.placer.connected(proposal), None)
    }

    /// The dial of a proposal has failed or, with no `error`, is late.
    pub fn failed(&self, proposal: Proposal, error: Option<io::Error>) {
        self.0.placer.failed(proposal, error);
    }

    /// The name of its service, or nothing for a fixed list of servers.
    pub fn service(&self) -> &str {
        self.0.placer.discovery().service()
    }

    /// Waits until it knows the servers and the live settings.
    pub async fn informed(&self) {
        self.0.placer.discovery().source().informed().await;
        drop(self.0.placer.discovery().current());
    }

    /// The znode under which its servers register, or nothing for a fixed list.
    pub fn folder(&self) -> String {
        self.0.placer.discovery().source().registry().map(Registry::folder_path).unwrap_or_default()
    }

    /// What it knows of the servers that a successor could not read in ZooKeeper.
    pub fn recollections(&self) -> Vec<Recollection<Address>> {
        self.0.placer.discovery().current().recollections(Instant::now().into())
    }

    /// Takes on the `recollections` of a predecessor. Call it once it is [informed](Self::informed).
    pub fn recall(&self, recollections: impl IntoIterator<Item = Recollection<Address>>) {
        let discovery = self.0.placer.discovery();
        let mut roster = discovery.current();
        for recollection in recollections.into_iter().filter(|it| discovery.may_dial(&it.server)) {
            roster.recall(recollection, Instant::now().into());
        }
    }

    /// Removes its own znodes, because a successor opens the new streams. It goes on watching the servers of its own.
    pub fn retire(&self) {
        self.0.placer.discovery().source().retired().cancel();
    }

    /// Takes on a stream that another process has opened to this [server](StreamGuard::server), and which may have
    /// [proved](StreamGuard::proves_server) it.
    pub fn adopt(&self, server: Address, is_plain: bool, proves_server: bool) -> StreamGuard {
        let mut claim = Claim::adopt(&self.0.placer.discovery().roster, server, is_plain);
        claim.was_up |= proves_server;
        let mut guard = StreamGuard::new(claim, None, &self.0);
        guard.opening = HangUpDetector::finished(Instant::now().into());
        guard
    }

    /// Waits until the guard of some stream has news: it is [cut](StreamGuard::is_cut), or its
    /// [keepalive trigger](StreamGuard::keepalive_trigger) has changed.
    pub async fn news(&self) {
        self.0.liveness.any_news.notified().await;
    }

    /// Asks every followed stream to leave, because the relay is stopping. A later call can raise the urgency.
    pub fn ask_all_to_leave(&self, urgency: Urgency) {
        self.0.moves.stop(urgency);
    }

    /// Ends the ZooKeeper session and saves any cache file.
    pub async fn close(&self) {
        self.0.close().await;
    }

    /// Ends the ZooKeeper session in the background.
    pub fn begin_close(&self) {
        self.0.placer.discovery().source().begin_close();
    }
}

fn key(source: SocketAddr) -> Arc<[u8]> {
    source.ip().to_canonical().to_string().as_bytes().into()
}
