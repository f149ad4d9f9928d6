//! The errors of starting a sidecar.

use std::io;
use std::net::SocketAddr;

use zklb_registry::Address;
use zklb_server::BindError;

/// Why a sidecar cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The sidecar cannot listen, or its settings do not fit together.
    #[error(transparent)]
    Bind(#[from] BindError),
    /// A forwarder would be open to every host, and its settings do not say that it should be.
    #[error(
        "any host that can reach {address} would reach {program} as if from this machine, which a program may trust \
         with no password; say who may connect with --allow (such as --allow 10.0.0.0/8) or --tls-ca, or open the \
         port to all with --bind {}",
        address.ip()
    )]
    #[non_exhaustive]
    Exposed {
        /// Where the forwarder would listen.
        address: SocketAddr,
        /// The program behind it.
        program: Address,
    },
    /// A forwarder that is not plain was told to accept PROXY headers. Its clients' hellos name their origin instead.
    #[error("accept_proxy would have no effect: it needs a plain forwarder")]
    AcceptProxyWithoutPlain,
    /// The system has no threads or descriptors left for the relay.
    #[error("cannot start the threads that relay: {0}")]
    Threads(io::Error),
    /// The sidecar would pass each connection on to itself.
    #[error("{0} is this process's own address, so each connection would go round for ever")]
    Loop(SocketAddr),
    /// The name of the program to observe has no address.
    #[error("cannot look up {program}: {cause}")]
    #[non_exhaustive]
    Lookup {
        /// The program.
        program: Address,
        /// The resolver's error.
        cause: io::Error,
    },
    /// The program to observe is on another machine, or in another network namespace.
    #[error("{0} is not on this machine, so its connections cannot be counted here; run beside it")]
    Remote(Address),
    /// The kernel does not list its sockets.
    #[error("cannot ask the kernel for its sockets: {0}")]
    Diagnostics(io::Error),
    /// A text is no [`CheckUrl`](crate::CheckUrl), for this reason.
    #[error("{0}")]
    CheckUrl(&'static str),
    /// A listener is to rebalance streams, and has no protocol in which to ask its clients to leave.
    #[error("a listener can rebalance streams only if it is given their protocol")]
    ConsentWithoutProtocol,
    /// A listener for a database has a setting that it cannot honour, for this reason.
    #[error("a listener for a database {0}")]
    NotForDatabases(&'static str),
    /// The file of passwords that this flag names cannot be used. Its path is left out, in case it is a password.
    #[error("cannot use {0}: {1}")]
    PasswordFile(&'static str, io::Error),
}
