//! The errors of starting a server and of pushing to a session.

use std::io;
use std::net::SocketAddr;

use zklb_registry::Host;

/// Why a server cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BindError {
    /// The server cannot listen on its address.
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        /// The address.
        address: SocketAddr,
        /// The system's error.
        cause: io::Error,
    },
    /// The advertised host is a wildcard.
    #[error("cannot advertise {0}, because clients cannot dial a wildcard; name a real address")]
    Wildcard(Host),
    /// A setting would have no effect on this kind of server.
    #[error("{setting} would have no effect: {reason}")]
    #[non_exhaustive]
    Unused {
        /// The name of the setting's method on the builder.
        setting: &'static str,
        /// Why the setting does not apply.
        reason: &'static str,
    },
    /// Active/standby was asked for without a service, which the election needs.
    #[error("an active/standby server must be registered under a service")]
    StandbyWithoutService,
    /// Active/standby was asked of an observer, which is not on the data path.
    #[error("an observer cannot keep clients from a standby; forward to the program instead")]
    StandbyOffThePath,
    /// TLS was asked of an observer, which is not on the data path.
    #[error("an observer cannot give its program TLS; forward to the program instead")]
    TlsOffThePath,
    /// The server cannot serve keys, for this reason.
    #[error("cannot serve keys: {0}")]
    Keys(&'static str),
    /// The process may open too few files to serve anyone.
    #[error("the limit of {0} open files leaves no room for sessions; raise it with \"ulimit -n\"")]
    Descriptors(u64),
    /// The listening socket that was given cannot be used.
    #[error("cannot use the listening socket: {0}")]
    Listener(io::Error),
}

/// Why a push or a state was not queued.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PushError {
    /// The session has left this server.
    #[error("the session is closed")]
    Closed,
    /// The client has not kept up with earlier pushes.
    #[error("the session's queue of pushes is full")]
    Full,
    /// A push is over the server's limit on frames, or a state over 4 KiB.
    #[error("it is over the limit of {limit} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// The limit.
        limit: usize,
    },
}
