use std::io;
use std::path::PathBuf;

/// Why a local ZooKeeper is not running.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No installation was found.
    #[error(
        "ZooKeeper is not installed; run \"apt-get install zookeeper\" or \
         \"brew install zookeeper\", or set ZOOKEEPER_HOME to an unpacked release"
    )]
    NotInstalled,
    /// `ZOOKEEPER_HOME` is set, but not to an installation.
    #[error(
        "ZOOKEEPER_HOME is {0:?}, which has no lib/zookeeper*.jar; unpack a -bin release there"
    )]
    BadHome(PathBuf),
    /// Java could not be started.
    #[error("cannot run {java:?}: {cause}; install Java, or set JAVA_HOME")]
    Java {
        /// The program that was tried.
        java: PathBuf,
        /// Why it failed.
        cause: io::Error,
    },
    /// A port is not free.
    #[error("cannot listen on 127.0.0.1:{port}: {cause}")]
    Port {
        /// The port.
        port: u16,
        /// Why it cannot be bound.
        cause: io::Error,
    },
    /// A node exited, or did not become ready in time.
    #[error("ZooKeeper on port {port} {what}; its log ends: {log}")]
    Failed {
        /// The node's client port.
        port: u16,
        /// Whether it exited or did not become ready.
        what: &'static str,
        /// The last line of its output.
        log: String,
    },
    /// Its files could not be written.
    #[error("cannot write ZooKeeper's files: {0}")]
    Io(#[from] io::Error),
}
