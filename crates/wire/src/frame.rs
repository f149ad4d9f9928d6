//! What a client and a server can say to each other.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;

use crate::session_id::SessionId;

/// The version of the protocol that this crate speaks.
pub const VERSION: u8 = 1;

/// The usual limit, in bytes, on a frame that comes before the welcome.
pub const MAX_HELLO: usize = 64 * 1024;

/// The most bytes of state that a server can leave with a client.
pub const MAX_STATE: usize = 4 * 1024;

/// The heartbeat intervals that a hello may name.
pub const HEARTBEATS: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(300);

/// One message of the protocol.
#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    /// The client's first word.
    Hello(Hello),
    /// The server has counted the client in, and waits to hear whether it stays.
    Seat(Count),
    /// The client takes its seat.
    Keep {
        /// The session's state. It may have changed since the hello.
        state: Bytes,
    },
    /// The session is open.
    Welcome {
        /// The server's count, this session included.
        count: Count,
        /// The largest payload that either side may send, in bytes.
        max_payload: u32,
    },
    /// The server has not counted the client in, and hangs up.
    Refusal {
        /// Why, for programs.
        reason: Reason,
        /// The server's count.
        count: Count,
        /// Why, for people.
        message: String,
    },
    /// Work for the handler.
    Request {
        /// The same on every retry.
        id: u64,
        /// How much longer the client will wait. Travels in whole milliseconds, rounded up.
        timeout: Option<Duration>,
        /// The application's bytes.
        payload: Bytes,
    },
    /// The end of a request: of the oldest unanswered one, unless the session is concurrent.
    Reply {
        /// The request's id.
        id: u64,
        /// How it ended.
        status: Status,
        /// The application's bytes, or a message if it did not end well.
        payload: Bytes,
    },
    /// Bytes from the server that answer no request.
    Push(Bytes),
    /// A sign of life that asks for one in return.
    Ping,
    /// A sign of life.
    Pong,
    /// The server's last word. Requests that have no reply by now did not run, unless it has said that they are running.
    Goodbye {
        /// Why, for programs.
        farewell: Farewell,
        /// Why, for people.
        message: String,
    },
    /// Bytes for the client to hand to the session's next server, in place of any earlier ones.
    State(Bytes),
    /// An offer to move. The client answers with a leave or a stay.
    Move {
        /// The next server's load must be under this.
        level: f64,
        /// The move is an improvement if the next server's load, with half a session more, is under
        /// this.
        load: f64,
    },
    /// The client has a seat elsewhere, and sends no more requests.
    Leave,
    /// The client declines the offer, or says unasked that its tie has ended.
    Stay {
        /// Whether it is tied to this server, rather than short of a seat.
        bound: bool,
    },
}

/// Who the client is and what it wants.
#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    /// The same on every server that the session visits.
    pub session: SessionId,
    /// How long the client stays quiet before it pings. Travels in whole milliseconds.
    pub heartbeat: Duration,
    /// A session, or only a seat.
    pub ask: Ask,
    /// The service that the client expects at this address. Empty means any.
    pub service: String,
    /// The zone that the client prefers. Empty means none.
    pub zone: String,
    /// What the session's last server left with the client, if anything.
    pub state: Bytes,
    /// Set if raw bytes are to follow the welcome, in place of frames.
    pub stream: Option<Origin>,
}

/// The plain connection that a stream stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// Its client.
    pub source: SocketAddr,
    /// What that client dialled.
    pub destination: SocketAddr,
    /// Whether it was placed with no regard to load, so that closing it would level nothing.
    pub bound: bool,
}

/// What a hello asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ask {
    /// A session, provided that the server's load is at or under the ceiling.
    Session {
        /// In connections per weight.
        ceiling: f64,
    },
    /// On the same condition, to be counted in while the client compares servers or leaves its last.
    Seat {
        /// In connections per weight.
        ceiling: f64,
    },
}

impl Ask {
    /// A session at any load.
    pub const ANY_LOAD: Self = Self::Session { ceiling: f64::INFINITY };
    /// A seat at any load.
    pub const ANY_SEAT: Self = Self::Seat { ceiling: f64::INFINITY };
    /// Only the count: no load is under this ceiling, so the answer is always a refusal.
    pub const COUNT: Self = Self::Session { ceiling: -1.0 };

    /// The highest load at which the server should agree.
    pub fn ceiling(self) -> f64 {
        let (Self::Session { ceiling } | Self::Seat { ceiling }) = self;
        ceiling
    }
}

/// A server's true count at the moment of its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    /// Sessions and seats, including the one that this answer grants.
    pub connections: u32,
    /// The server's capacity relative to its peers.
    pub weight: NonZeroU32,
    /// The percentage of its weight that counts, from 1 to 100. It is lower during a slow start.
    pub ramp: u8,
    /// Grows with every change of the rest, so it tells which of two counts is later.
    pub revision: u64,
}

/// Why a server refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// Its load is above the hello's ceiling.
    AboveCeiling,
    /// It is at its cap.
    Full,
    /// It is draining.
    Draining,
    /// It belongs to another service, or has streams for a session or sessions for a stream.
    WrongService,
    /// The hello was late, malformed, too large or of an unknown version.
    BadHello,
    /// It is a standby.
    NotLeader,
    /// The program that it stands in front of is down.
    Down,
    /// It takes only TLS.
    Tls,
    /// Anything else, including the reasons of later releases.
    Other,
    /// The application will not have this client, here or on any other server.
    Denied,
}

impl Reason {
    /// Every reason. Its code on the wire is its place here.
    pub const ALL: &[Self] = &[
        Self::Other,
        Self::AboveCeiling,
        Self::Full,
        Self::Draining,
        Self::WrongService,
        Self::BadHello,
        Self::NotLeader,
        Self::Down,
        Self::Tls,
        Self::Denied,
    ];

    /// Its name in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::AboveCeiling => "above_ceiling",
            Self::Full => "full",
            Self::Draining => "draining",
            Self::WrongService => "wrong_service",
            Self::BadHello => "bad_hello",
            Self::NotLeader => "not_leader",
            Self::Down => "down",
            Self::Tls => "tls",
            Self::Denied => "denied",
            Self::Other => "other",
        }
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// With a reply.
    Ok,
    /// With an error.
    Failed,
    /// With a panic, part of the way through.
    Panicked,
    /// With an error that is the request's fault.
    BadRequest,
    /// It did not run, because the server has too much to do.
    Overloaded,
    /// It did not run, because its time was up.
    Expired,
    /// The handler has let it be cancelled, part of the way through.
    Cancelled,
    /// The server has dropped it half done. A goodbye follows.
    CutOff,
}

/// Why a server ends a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Farewell {
    /// It is stopping.
    Draining,
    /// The client broke the protocol.
    Violation,
    /// The client asked to leave.
    Moved,
    /// Anything else, including the reasons of later releases.
    Other,
    /// The application has closed the session, which is not to look for another server.
    Closed,
}
