//! Why a check has failed. It is logged and published, so it repeats nothing that the check has sent.

use std::io::{self, ErrorKind};
use std::time::Duration;

use zklb_net::{is_local_fault, is_shortage};
use zklb_protocols::database;

#[derive(Debug, thiserror::Error)]
pub(super) enum ProbeError {
    #[error("{}", describe(.0))]
    Connect(io::Error),
    /// The port of an HTTP check cannot be reached, though the program's own can.
    #[error("its port {port} for health checks fails: {}", describe(.1), port = .0)]
    HealthPort(u16, io::Error),
    #[error("its check command cannot be run: {0}")]
    Spawn(io::Error),
    #[error("its file of passwords cannot be read: {0}")]
    PasswordFile(io::Error),
    /// A database has no room for the check's connection, which shows that it runs.
    #[error("it has no room for the check's connection: {0}")]
    Full(String),
    #[error("{}", describe(.0))]
    Io(#[from] io::Error),
    #[error("no answer within {0:?}")]
    Silent(Duration),
    #[error("it hung up without an answer")]
    HungUp,
    #[error("it does not answer in {0}, or not in the clear")]
    Foreign(&'static str),
    #[error("its gRPC health service says NOT_SERVING")]
    NotServing,
    /// An answer lacks the expected bytes. The `detail` may differ at each check, and the `summary` does not.
    #[error("{detail}")]
    Mismatch { summary: String, detail: String },
    /// The answer was wrong in another way.
    #[error("{0}")]
    Wrong(String),
}

impl From<database::Error> for ProbeError {
    fn from(error: database::Error) -> Self {
        match error {
            database::Error::Io(error) if error.kind() == ErrorKind::UnexpectedEof => Self::HungUp,
            database::Error::Io(error) => Self::Io(error),
            database::Error::Foreign(protocol) => Self::Foreign(protocol),
            database::Error::Full(text) => Self::Full(text),
            database::Error::Refused(text) => {
                Self::Wrong(format!("{text} (see --check-user and --check-password-file)"))
            }
            error => Self::Wrong(error.to_string()),
        }
    }
}

impl ProbeError {
    /// The cause as it is published. It stays the same while the fault does, since it names an alert and a series.
    pub(super) fn summary(&self) -> String {
        if let Self::Mismatch { summary, .. } = self { summary.clone() } else { self.to_string() }
    }

    /// Whether the check says nothing about the program, mostly because the fault is this machine's.
    /// A missing route or a
    /// firewall does not count as such: a forwarder that cannot reach its program cannot serve, and must withdraw.
    pub(super) fn is_inconclusive(&self) -> bool {
        use ErrorKind::{NetworkDown, NetworkUnreachable, PermissionDenied, WouldBlock};
        match self {
            Self::Connect(error) | Self::HealthPort(_, error) => {
                is_local_fault(error)
                    && !matches!(error.kind(), NetworkDown | NetworkUnreachable | PermissionDenied)
            }
            Self::Spawn(error) => is_shortage(error) || error.kind() == WouldBlock,
            Self::PasswordFile(_) | Self::Full(_) => true,
            _ => false,
        }
    }
}

fn describe(error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::ConnectionRefused => "it refuses connections".into(),
        ErrorKind::ConnectionReset => "it resets connections".into(),
        _ => error.to_string(),
    }
}
