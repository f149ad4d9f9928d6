//! Byte streams to the least loaded server, for an application that has a protocol of its own.

mod counted;
mod guard;
mod hang_ups;
#[cfg(feature = "hyper")]
mod hyper;
mod liveness;
mod moves;
pub mod relay;
mod sockets;

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use zklb_balance::{BreakerMode, BreakerState};
use zklb_net::sys::{Transport, unique_id};
use zklb_registry::Address;
use zklb_wire::Origin;

pub use self::counted::Stream;
use self::guard::StreamGuard;
use self::hang_ups::LateResets;
use self::liveness::Liveness;
use self::moves::Moves;
use crate::builder::{Builder, Servers};
use crate::discovery::filter::Mode;
use crate::discovery::open_streams::SharedTransport;
use crate::error::ConnectError;
use crate::key::Key;
use crate::metrics::Metric;
use crate::monitor::Monitor;
use crate::placement::Placer;
use crate::placement::claim::Claim;
use crate::placement::dial::{OWN_ADDRESS, Placed};
use crate::placement::early_data::EarlyData;
use crate::placement::search::Purpose;

/// Opens byte streams to a service's plain servers and forwarders, each where the [`Policy`](crate::Policy) says.
///
/// It takes the place of `TcpStream::connect`. A plain server is a `zklb_server::Acceptor`, an observed program,
/// or any that Curator has registered. Its clones share one ZooKeeper session, one view of the servers and the
/// breakers.
///
/// ```no_run
/// use tokio::io::AsyncWriteExt;
/// use zklb_client::{Connector, Service};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let connector = Connector::new(Service::new("127.0.0.1:2181", "redis")?);
/// let mut stream = connector.connect().await?;
/// stream.write_all(b"PING\r\n").await?;
/// # Ok(()) }
/// ```
///
/// A stream stays on its server and ends with it, so it is for the application to connect again. Of the
/// [`Builder`]'s settings, those for requests have no effect, breakers judge by dials and hang-ups, and a fixed list is
/// one of plain servers.
#[derive(Clone)]
pub struct Connector {
    placer: Arc<Placer>,
    liveness: Arc<Liveness>,
    moves: Arc<Moves>,
    late_resets: Arc<LateResets>,
    key: Key,
}

impl Builder {
    /// Makes a connector, which starts following ZooKeeper in the background. Needs a tokio runtime.
    pub fn build_connector(self) -> Connector {
        let mode =
            Mode::Streams { may_dial: Box::new(|_| true), preamble: None, keeps_spares: false };
        let allows_loss = false;
        Connector::start(self, mode, allows_loss)
    }
}

impl Connector {
    /// A connector with the default settings. Needs a tokio runtime.
    pub fn new(servers: impl Into<Servers>) -> Self {
        Self::builder(servers).build_connector()
    }

    /// The default settings, to change before [`Builder::build_connector`].
    pub fn builder(servers: impl Into<Servers>) -> Builder {
        Builder::new(servers.into())
    }

    fn start(settings: Builder, mode: Mode, allows_loss: bool) -> Self {
        let sees_requests = false;
        settings.warn_of_idle_settings(sees_requests);
        let key = Key::none(&settings.settings.policy);
        let placer = Placer::start(settings, mode);
        let liveness = Liveness::start(&placer);
        let moves = Moves::new(allows_loss);
        let late_resets = LateResets::start(&placer);
        Self { placer, liveness, moves, late_resets, key }
    }

    /// A clone whose streams have `key`, for [`Policy::Hash`](crate::Policy::Hash) or a custom policy. Otherwise
    /// each stream has a random one. With no such policy, [`connect`](Self::connect) fails.
    #[must_use]
    pub fn with_key(&self, key: impl AsRef<[u8]>) -> Self {
        Self { key: self.key.binding(key.as_ref()), ..self.clone() }
    }

    /// Opens a stream. While no server takes it, this keeps trying until the connect timeout.
    pub async fn connect(&self) -> Result<Stream, ConnectError> {
        let (claim, transport, greeting) = self.open_own().await?;
        let transport = Arc::new(Mutex::new(transport));
        let mut guard = self.guard(claim, Some(transport.clone()));
        guard.note_greeting(&greeting);
        Ok(Stream::new(transport, greeting, guard))
    }

    /// The known servers in order of address, each with the number of this connector's streams on it.
    pub fn streams_by_server(&self) -> Vec<(Address, u32)> {
        self.placer.discovery().sessions_by_server()
    }

    /// The known servers in order of address, each with the state of this connector's breaker for it.
    pub fn breakers(&self) -> Vec<(Address, BreakerState)> {
        self.placer.discovery().breakers()
    }

    /// Sets the mode of the breaker for one server. A live setting overrules it.
    pub fn force_breaker(&self, server: &Address, mode: BreakerMode) {
        self.placer.discovery().force_breaker(server, mode);
    }

    /// Its metrics and readiness, in which a stream is a session. It counts nothing until this is first called.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.placer.clone())
    }

    /// Ends the ZooKeeper session and saves any cache file, before the process exits. Streams go on.
    pub async fn close(&self) {
        self.placer.discovery().source().close().await;
    }

    /// Places a stream of this process's own.
    async fn open_own(&self) -> Result<(Claim, Transport, Bytes), ConnectError> {
        let key = self.key.value.clone().unwrap_or_else(|| unique_id().into_bytes().into());
        self.open(OWN_ADDRESS, OWN_ADDRESS, key, None).await
    }

    /// Places a stream. A forwarder passes `source` and `destination` on to its program. The bytes that this returns
    /// have been read from the server already.
    async fn open(
        &self,
        source: SocketAddr,
        destination: SocketAddr,
        key: Arc<[u8]>,
        early: Option<Arc<EarlyData>>,
    ) -> Result<(Claim, Transport, Bytes), ConnectError> {
        let origin = Origin { source, destination, bound: self.placer.discovery().is_bound() };
        let placed = self.placer.place_in_time(Purpose::Stream(origin, early), key).await;
        let Placed { link, claim, .. } = placed
            .inspect_err(|_| self.placer.metrics().record(Metric::Stream { opened: false }))?;
        self.key.check(&self.placer)?;
        let (transport, greeting) = link.into_parts();
        Ok((claim, transport, greeting))
    }

    fn guard(&self, claim: Claim, transport: Option<SharedTransport>) -> StreamGuard {
        self.placer.metrics().record(Metric::Stream { opened: true });
        StreamGuard::new(claim, transport, self)
    }
}

impl std::fmt::Debug for Connector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}
