//! What is recorded of each connection as it ends. `docs/operating/troubleshooting.md` has the format.
//!
//! The access log has one destination for the whole process, and costs nothing until a command has set that.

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
    /// Who connected, and when.
    pub arrival: Arrival,
    /// The server, or `None` if no server has taken the connection.
    pub server: Option<&'a dyn Display>,
    /// The id of a framed session.
    pub session: Option<&'a dyn Display>,
    /// The bytes that it carried.
    pub volume: Volume,
}

impl<'a> Connection<'a> {
    /// A connection that got no server.
    pub fn unserved(service: &'a str, arrival: Arrival) -> Self {
        Self { service, arrival, server: None, session: None, volume: Volume::default() }
    }
}

/// Who has connected, and when.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The original client's address, as far as it is known. The connection may have come through a listener or another
    /// balancer.
    pub client: SocketAddr,
    /// When it was accepted.
    pub at: Instant,
}

impl Arrival {
    /// The arrival of `client` at this moment.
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
    /// A volume of `bytes` from the client, and none to it.
    pub fn incoming(bytes: usize) -> Self {
        Self { bytes_in: bytes as u64, bytes_out: 0 }
    }

    /// A volume of `bytes` to the client, and none from it.
    pub fn outgoing(bytes: usize) -> Self {
        Self { bytes_in: 0, bytes_out: bytes as u64 }
    }

    /// The sum of both directions.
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
    /// Both directions were closed cleanly, and this peer closed first.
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
    /// The connection was reset in order to move it.
    Shed,
    /// The connection was still open at the end of a drain timeout.
    DrainTimeout,
    /// An active/standby server stopped leading.
    TermEnded,
    /// The peer's certificate was revoked.
    Revoked,
    /// An operator closed the connection.
    OperatorClosed,
    /// A listener found no server in time.
    NoServer,
    /// A server refused the connection, for this reason.
    Refused(&'static str),
    /// The kernel refused to go on polling the sockets, or the handler panicked.
    InternalError,
}

impl Ending {
    /// The ending of a connection whose socket to `peer` has failed with `cause`.
    pub fn failure(peer: Peer, cause: ErrorKind) -> Self {
        match cause {
            // Linux reports this when a peer had closed cleanly before it was sent more.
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
