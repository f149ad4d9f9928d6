//! What is recorded of each connection as it ends. `docs/operating/troubleshooting.md` has the format.
//!
//! Like the other log it has one destination for the whole process, and costs nothing until a command has set that.

use std::fmt::{self, Display};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::ops::AddAssign;
use std::sync::OnceLock;
use std::time::Instant;

type Sink = Box<dyn Fn(&Connection<'_>, Ending) + Send + Sync>;

static SINK: OnceLock<Sink> = OnceLock::new();

/// Has `sink` called for each connection that ends from now on. It must never block. Only the first call counts.
pub fn send_to(sink: impl Fn(&Connection<'_>, Ending) + Send + Sync + 'static) {
    let _ = SINK.set(Box::new(sink));
}

/// Whether there is an access log.
pub fn is_enabled() -> bool {
    SINK.get().is_some()
}

/// Logs the end of `connection`.
pub fn record(connection: &Connection<'_>, ending: Ending) {
    SINK.get().inspect(|sink| sink(connection, ending));
}

/// A stream, a session, or an attempt at either.
pub struct Connection<'a> {
    /// Empty for a fixed list of servers.
    pub service: &'a str,
    /// Who made it, and when.
    pub arrival: Arrival,
    /// `None` if no server has taken it.
    pub server: Option<&'a dyn Display>,
    /// The id of a framed session.
    pub session: Option<&'a dyn Display>,
    /// What has passed.
    pub volume: Volume,
}

impl<'a> Connection<'a> {
    /// One that got no server.
    pub fn unserved(service: &'a str, arrival: Arrival) -> Self {
        Self { service, arrival, server: None, session: None, volume: Volume::default() }
    }
}

/// Who has connected, and when.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The first client that is known, which may be behind a listener or another balancer.
    pub client: SocketAddr,
    /// When it was accepted.
    pub at: Instant,
}

impl Arrival {
    /// `client` has just connected.
    pub fn now(client: SocketAddr) -> Self {
        Self { client, at: Instant::now() }
    }
}

/// Bytes in both directions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Volume {
    /// From the client.
    pub bytes_in: u64,
    /// To the client.
    pub bytes_out: u64,
}

impl Volume {
    /// Only from the client.
    pub fn incoming(bytes: usize) -> Self {
        Self { bytes_in: bytes as u64, bytes_out: 0 }
    }

    /// Only to the client.
    pub fn outgoing(bytes: usize) -> Self {
        Self { bytes_in: 0, bytes_out: bytes as u64 }
    }

    /// Both together.
    pub fn total(self) -> u64 {
        self.bytes_in.saturating_add(self.bytes_out)
    }
}

impl AddAssign for Volume {
    fn add_assign(&mut self, more: Self) {
        self.bytes_in = self.bytes_in.saturating_add(more.bytes_in);
        self.bytes_out = self.bytes_out.saturating_add(more.bytes_out);
    }
}

/// One of a connection's two peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Peer {
    Client,
    Server,
}

/// Who ended a connection, and why. Scripts rely on how each is displayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Both directions ended in order, and this peer's first.
    Closed(Peer),
    /// The peer reset its connection.
    Reset(Peer),
    /// The peer stopped answering heartbeats, keepalive probes or retransmissions.
    Timeout(Peer),
    /// The peer broke the rules of TLS or of the framed protocol.
    Error(Peer),
    /// A session's client held buffers that others were waiting for.
    ClientStalled,
    /// A listener found its server dead.
    ServerDead,
    /// A stopping server said goodbye to a session that had not moved.
    ServerStopped,
    /// The client left when it was asked to.
    Moved,
    /// It was reset in order to move it.
    Shed,
    /// It was still open at the end of a drain timeout.
    DrainTimeout,
    /// An active/standby server stopped leading.
    TermEnded,
    /// Its peer's certificate was revoked.
    Revoked,
    /// An operator closed it.
    OperatorClosed,
    /// A listener found no server in time.
    NoServer,
    /// A server turned it away, for this reason.
    Refused(&'static str),
    /// The system would not go on watching its sockets, or its handler panicked.
    InternalError,
}

impl Ending {
    /// The connection to `peer` has failed with `cause`.
    pub fn failure(peer: Peer, cause: ErrorKind) -> Self {
        match cause {
            // Linux's error for a peer that had closed in order before it was sent more.
            ErrorKind::BrokenPipe => Self::Closed(peer),
            ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                Self::Timeout(peer)
            }
            ErrorKind::InvalidData => Self::Error(peer),
            _ => Self::Reset(peer),
        }
    }
}

impl Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Client => "client",
            Self::Server => "server",
        })
    }
}

impl Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed(peer) => write!(f, "{peer}_closed"),
            Self::Reset(peer) => write!(f, "{peer}_reset"),
            Self::Timeout(peer) => write!(f, "{peer}_timeout"),
            Self::Error(peer) => write!(f, "{peer}_error"),
            Self::ClientStalled => f.write_str("client_stalled"),
            Self::ServerDead => f.write_str("server_dead"),
            Self::ServerStopped => f.write_str("server_stopped"),
            Self::Moved => f.write_str("moved"),
            Self::Shed => f.write_str("shed"),
            Self::DrainTimeout => f.write_str("drain_timeout"),
            Self::TermEnded => f.write_str("term_ended"),
            Self::Revoked => f.write_str("certificate_revoked"),
            Self::OperatorClosed => f.write_str("operator_closed"),
            Self::NoServer => f.write_str("no_server"),
            Self::Refused(reason) => write!(f, "refused_{reason}"),
            Self::InternalError => f.write_str("internal_error"),
        }
    }
}
