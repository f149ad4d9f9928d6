//! The errors of connecting and of calls, and the ways in which a session loses its server.

use std::time::Duration;

use zklb_registry::Address;

/// Why no server took a session.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The list of servers has never been read.
    #[error("no list of servers from ZooKeeper at {ensemble}; check that it runs and lets us read")]
    #[non_exhaustive]
    NoDirectory {
        /// The connect string.
        ensemble: String,
    },
    /// The list has never been read, because ZooKeeper rejects our password or certificate, or we reject its
    /// certificate.
    #[error("no session with ZooKeeper at {ensemble}: {cause}")]
    #[non_exhaustive]
    Rejected {
        /// The connect string.
        ensemble: String,
        /// What was rejected, and by whom.
        cause: String,
    },
    /// The list holds no server that takes sessions.
    #[error("no servers {detail}")]
    #[non_exhaustive]
    NoServers {
        /// The rest of the message, which says why. It is for people, and its wording may change.
        detail: String,
    },
    /// Every server said that it is at its cap.
    #[error("all servers full")]
    AllFull,
    /// Every server failed or refused.
    #[error("no server took the session: {}", describe(.causes))]
    #[non_exhaustive]
    Unavailable {
        /// What each server did.
        causes: Vec<(Address, String)>,
    },
    /// Servers were asked, but time ran out before any of them answered.
    #[error("no server answered in time")]
    TimedOut,
    /// The service's application rejects this client. No other server is asked, and no breaker counts it.
    #[error("the session was denied: {0:?}")]
    Denied(String),
    /// A key was given, but the server serves no keys, and the policy would place the session with no regard to it.
    #[error(
        "a key needs the policy \"hash\" or a custom one, or servers that own keys; set that policy, or give no key"
    )]
    KeyWithoutHashing,
    /// The session's key has an owner, which has not taken the session. If that server has died, the key is free once
    /// its ZooKeeper session has expired.
    #[error("the key's owner {owner} has not taken the session: {cause}")]
    #[non_exhaustive]
    OwnerUnavailable {
        /// The owner.
        owner: Address,
        /// What it did.
        cause: String,
    },
}

fn describe(causes: &[(Address, String)]) -> String {
    const SHOWN: usize = 3;
    let mut parts: Vec<_> =
        causes.iter().take(SHOWN).map(|(server, cause)| format!("{server}: {cause}")).collect();
    if causes.len() > SHOWN {
        parts.push(format!("and {} more", causes.len() - SHOWN));
    }
    parts.join("; ")
}

/// Why a request has no reply. [`Self::may_have_run`] tells whether it is safe to send again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The handler ran and returned this error.
    #[error("the handler failed: {0:?}")]
    Failed(String),
    /// The handler found fault with the request itself.
    #[error("the request is bad: {0:?}")]
    BadRequest(String),
    /// The handler panicked part of the way through.
    #[error("the request may have run: the handler panicked")]
    Panicked,
    /// A server was lost with the request, and it could not be sent again: it is not idempotent,
    /// no other server came in time, or it has outlived five servers. A streamed reply ends so when it is cut off.
    #[error("the request may have run: its server was lost before it replied")]
    Interrupted,
    /// The timeout passed after a server had got the request.
    #[error("the request may have run: it timed out")]
    TimedOut,
    /// The timeout passed before any handler began the request.
    #[error("the request did not run: it timed out before its turn")]
    Expired,
    /// The server was overloaded, and did not run the request.
    #[error("the request did not run: the server is overloaded")]
    Overloaded,
    /// The client's bulkhead and its queue are full.
    #[error("the request did not run: the client has too many in flight")]
    Rejected,
    /// The breaker of the session's server is open, and no other server has room for the session.
    #[error("the request did not run: its server's breaker is open, and no other has room")]
    ShortCircuited,
    /// The application has closed the session, through this or another clone.
    #[error("the request did not run: the session is closed")]
    Closed,
    /// The session has been without a server for the connect timeout. It keeps looking.
    #[error("the request did not run: {0}")]
    Unavailable(ConnectError),
    /// The payload and any metadata are over the server's limit.
    #[error("the request did not run: its {size} bytes are over the server's limit of {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// The payload's size.
        size: usize,
        /// The server's limit.
        limit: usize,
    },
    /// The server's application has closed the session, and said this.
    #[error("the request did not run: the server has closed the session: {0:?}")]
    ClosedByServer(String),
    /// The session has ended, because the server that it moved or failed over to denied it with this message.
    #[error("the request did not run: the session was denied: {0:?}")]
    Denied(String),
    /// The server is of an earlier release, which lacks this feature.
    #[error("the request did not run: its server does not support {0}")]
    Unsupported(&'static str),
    /// The request's metadata is over 4 KiB, or it is a typed request that cannot be written as JSON.
    #[error("the request did not run: it cannot be encoded: {0}")]
    Unencodable(String),
    /// The reply to a typed request does not have the reply's type.
    #[error("the reply is bad: {0:?}")]
    BadReply(String),
}

impl CallError {
    /// Whether a handler may have seen the request. If not, sending it again is always safe.
    pub fn may_have_run(&self) -> bool {
        use CallError::{BadReply, BadRequest, Failed, Interrupted, Panicked, TimedOut};
        matches!(self, Failed(_) | BadRequest(_) | BadReply(_) | Panicked | Interrupted | TimedOut)
    }
}

/// How a session lost its server.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Loss {
    /// The server stopped before the session had found another, and said goodbye. No request fails for this.
    #[error("it is stopping")]
    Drained,
    /// The server ended the session for another reason, with this message.
    #[error("it said {0:?}")]
    Dismissed(String),
    /// The server missed three heartbeats.
    #[error("silent for {0:.1?}")]
    Silent(Duration),
    /// The server's breaker is open, and the server was too slow to let the session move.
    #[error("its breaker is open")]
    Tripped,
    /// The connection was closed or reset, or the server broke the protocol.
    #[error("{0}")]
    Broken(String),
}
