//! The frames that a client and a server exchange, and the types of their fields.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use zklb_balance::Count;

use crate::capabilities::Capabilities;
use crate::metadata::Metadata;
use crate::session_id::SessionId;

/// The version of the protocol that this crate speaks.
pub const VERSION: u8 = 1;

/// The default limit, in bytes, on a frame that comes before the welcome.
pub const MAX_HELLO: usize = 64 * 1024;

/// The most bytes of state that a server can leave with a client.
pub const MAX_STATE: usize = 4 * 1024;

/// The most bytes of credentials that a client can present.
pub const MAX_CREDENTIALS: usize = 16 * 1024;

/// The most bytes of a key that has an owner.
pub const MAX_KEY: usize = 255;

/// The bytes that each part of a streamed reply counts for besides its payload, so that empty parts are bounded too.
pub const PART_OVERHEAD: usize = 64;

/// The heartbeat intervals that a hello may name.
pub const HEARTBEATS: RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(300);

/// One message of the protocol.
///
/// A frame is moved several times on the path of each request, so no variant may be larger than `Request`. That is
/// why the hello is boxed.
#[derive(Clone, Debug, PartialEq)]
pub enum Frame {
    /// The client's first frame.
    Hello(Box<Hello>),
    /// A reservation. The server counts the client as a connection, but opens no session until the client sends
    /// [`Self::Keep`]. A client that hangs up instead gives the seat back.
    Seat {
        /// The server's count, this seat included.
        count: Count,
        /// What the server supports.
        capabilities: Capabilities,
    },
    /// The client's proof of who it is. It is sent after the seat and before the keep.
    Credentials(Bytes),
    /// The client asks for a session in the seat that it holds.
    Keep {
        /// The session's state. It may have changed since the hello.
        state: Bytes,
    },
    /// The server has opened the session.
    Welcome {
        /// The server's count, this session included.
        count: Count,
        /// The largest payload that either side may send, in bytes.
        max_payload: u32,
        /// What the server supports.
        capabilities: Capabilities,
    },
    /// The server does not admit the client, and hangs up.
    Refusal {
        /// The reason, for programs.
        reason: Reason,
        /// The server's count, without this client.
        count: Count,
        /// The reason, for people.
        message: String,
    },
    /// Work for the session's handler.
    Request {
        /// The request's number in its session. A retry keeps it.
        id: u64,
        /// How much longer the client will wait. It is sent in whole milliseconds, rounded up.
        timeout: Option<Duration>,
        /// The application's keys and values. A request that has any is sent as another kind of frame.
        metadata: Metadata,
        /// The application's bytes.
        payload: Bytes,
    },
    /// The client no longer waits for the request with this id. The server still answers it.
    Cancel(u64),
    /// The answer to a request. Unless the session is concurrent, it answers the oldest unanswered one.
    Reply {
        /// The request's id.
        id: u64,
        /// How the request ended.
        status: Status,
        /// The application's bytes, or an error message if the status is not [`Status::Ok`].
        payload: Bytes,
    },
    /// Bytes from the server that answer no request.
    Push(Bytes),
    /// The client's heartbeat, which the server answers.
    Ping,
    /// The server's heartbeat.
    Pong,
    /// The server has begun the request with this id, and will answer it after the goodbye that follows.
    Running(u64),
    /// The server ends the session. An unanswered request did not run, unless [`Self::Running`] has named it.
    Goodbye {
        /// The reason, for programs.
        reason: GoodbyeReason,
        /// The reason, for people.
        message: String,
    },
    /// Bytes that the client is to pass to the session's next server. They replace any earlier state.
    State(Bytes),
    /// An offer: the server asks the session to move to a less loaded server. The client answers with
    /// [`Self::Leave`] or [`Self::Stay`].
    Move {
        /// The next server's load must be under this.
        level: f64,
        /// The move is an improvement if the next server's load, with half a session more, is under this.
        load: f64,
    },
    /// The client has a seat on another server, and sends no more requests to this one.
    Leave,
    /// The client declines an offer. It also sends this unasked, with `bound` unset, when it wants offers again.
    Stay {
        /// Set if the session is bound to this server, so that further offers are of no use. Unset if the client
        /// only found no seat elsewhere.
        bound: bool,
    },
    /// The client has room for so many more bytes of a streamed reply. Just before a request, it asks for such a reply.
    Credit {
        /// The request's id.
        id: u64,
        /// Each part counts as its payload and [`PART_OVERHEAD`].
        bytes: u32,
    },
    /// One part of a streamed reply.
    Part {
        /// The request's id.
        id: u64,
        /// The application's bytes.
        payload: Bytes,
    },
    /// A streamed reply has no more parts. Only with [`Status::Ok`] is it whole.
    End {
        /// The request's id.
        id: u64,
        /// How the stream ended.
        status: Status,
        /// Why it has failed.
        message: String,
    },
    /// The session's key has a new owner, to which the client is to go after the goodbye that follows.
    Follow {
        /// What the client presents there, to show that it has had every push from this server.
        ticket: u64,
        /// The owner's address.
        owner: String,
    },
    /// The session may have missed pushes of its key.
    CatchUp,
}

impl Frame {
    /// The application's bytes in a reply, a part of one or a push.
    #[inline]
    pub fn server_payload(&self) -> Option<&Bytes> {
        match self {
            Self::Reply { payload, .. } | Self::Part { payload, .. } | Self::Push(payload) => {
                Some(payload)
            }
            _ => None,
        }
    }
}

const _: () = assert!(size_of::<Frame>() <= 72, "box the variant that has made frames larger");

/// Who the client is and what it wants.
#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    /// The session's id, which is the same on every server that the session visits.
    pub session: SessionId,
    /// How long the client stays quiet before it pings. It is sent in whole milliseconds.
    pub heartbeat: Duration,
    /// Whether the client wants a session or only a seat, and up to which load.
    pub ask: Ask,
    /// The service that the client expects at this address. Empty means any.
    pub service: String,
    /// The zone that the client prefers. Empty means none.
    pub zone: String,
    /// The state that the session's last server left with the client, if any.
    pub state: Bytes,
    /// Set if raw bytes are to follow the welcome, in place of frames.
    pub stream: Option<Origin>,
    /// What the client supports.
    pub capabilities: Capabilities,
    /// The key whose owner the client looks for. A server that serves no keys ignores it.
    pub key: Option<WantedKey>,
}

/// The key that a hello names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WantedKey {
    /// The key.
    pub name: Bytes,
    /// The ticket of the session's last [`Frame::Follow`], or 0.
    pub ticket: u64,
    /// Set if the peer is no client, but the key's owner, which is to send a [`KeyHandover`](crate::KeyHandover).
    pub is_handover: bool,
}

impl From<Hello> for Frame {
    fn from(hello: Hello) -> Self {
        Self::Hello(Box::new(hello))
    }
}

/// The original TCP connection whose bytes a stream carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The address of the original client.
    pub source: SocketAddr,
    /// The address that the original client dialled.
    pub destination: SocketAddr,
    /// Whether the stream was placed with no regard to load. Its client would then come back to the same server, so
    /// closing it does nothing for balance.
    pub bound: bool,
}

/// What a hello asks for. The server grants it only if its load is at or under the ceiling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ask {
    /// An open session.
    Session {
        /// The highest acceptable load, in connections per weight.
        ceiling: f64,
    },
    /// A [seat](Frame::Seat), which the client holds while it compares servers or leaves its last one.
    Seat {
        /// The highest acceptable load, in connections per weight.
        ceiling: f64,
    },
}

impl Ask {
    /// A session at any load.
    pub const ANY_LOAD: Self = Self::Session { ceiling: f64::INFINITY };
    /// A seat at any load.
    pub const ANY_SEAT: Self = Self::Seat { ceiling: f64::INFINITY };
    /// Asks only for the count. No load is under this ceiling, so the answer is always a refusal.
    pub const COUNT: Self = Self::Session { ceiling: -1.0 };

    /// A seat only if the server owns the hello's key already, since an owner ignores the ceiling.
    pub const SEAT_OF_OWNER: Self = Self::Seat { ceiling: f64::NEG_INFINITY };

    /// The highest load at which the server should agree.
    pub fn ceiling(self) -> f64 {
        let (Self::Session { ceiling } | Self::Seat { ceiling }) = self;
        ceiling
    }
}

/// Why a server refuses a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The server's load is above the hello's ceiling.
    AboveCeiling,
    /// The server is at its cap on connections.
    Full,
    /// The server is draining.
    Draining,
    /// The server belongs to another service, or the hello asks a server of streams for a session, or the reverse.
    WrongService,
    /// The hello was late, malformed, too large or of an unknown version.
    BadHello,
    /// The server is a standby.
    NotLeader,
    /// The program that the server forwards to is down.
    Down,
    /// The server accepts only TLS.
    Tls,
    /// Any other reason, including those of later releases.
    Other,
    /// The application rejects this client, and would on any other server.
    Denied,
    /// Another server owns the hello's key. The message is its address.
    Redirect,
}

impl Reason {
    /// Every reason. A reason's code on the wire is its index here.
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
        Self::Redirect,
    ];

    /// The reason's label in metrics.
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
            Self::Redirect => "redirect",
            Self::Other => "other",
        }
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The handler returned a reply.
    Ok,
    /// The handler returned an error.
    Failed,
    /// The handler panicked part of the way through.
    Panicked,
    /// The handler found fault with the request, which would fail on any server.
    BadRequest,
    /// The request did not run, because the server has too much to do.
    Overloaded,
    /// The request did not run, because its deadline had passed.
    Expired,
    /// The handler let the request be cancelled part of the way through.
    Cancelled,
    /// The server dropped the request half done. A goodbye follows.
    CutOff,
    /// The handler returned a stream, whose parts follow.
    Streaming,
}

/// Why a server ends a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GoodbyeReason {
    /// The server is stopping.
    Draining,
    /// The client broke the protocol.
    Violation,
    /// The client asked to leave.
    Moved,
    /// Any other reason, including those of later releases.
    Other,
    /// The application has closed the session, so the client must not look for another server.
    Closed,
}
