//! Why a check has failed. It is logged and published, so it repeats nothing that the check has sent.

use std::io::{self, ErrorKind};
use std::time::Duration;

use zklb_net::{is_local_fault, is_shortage};

#[derive(Debug, thiserror::Error)]
pub(super) enum ProbeError {
    #[error("{}", describe(.0))]
    Connect(io::Error),
    /// The port of an HTTP check cannot be reached, though the program's own can.
    #[error("its port {port} for health checks fails: {}", describe(.1), port = .0)]
    HealthPort(u16, io::Error),
    #[error("its check command cannot be run: {0}")]
    Spawn(io::Error),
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

impl ProbeError {
    /// The cause as it is published. It stays the same while the fault does, since it names an alert and a series.
    pub(super) fn summary(&self) -> String {
        if let Self::Mismatch { summary, .. } = self { summary.clone() } else { self.to_string() }
    }

    /// Whether the fault is this machine's, so that the check says nothing about the program. A missing route or a
    /// firewall does not count as such: a forwarder that cannot reach its program cannot serve, and must withdraw.
    pub(super) fn is_inconclusive(&self) -> bool {
        use ErrorKind::{NetworkDown, NetworkUnreachable, PermissionDenied, WouldBlock};
        match self {
            Self::Connect(error) | Self::HealthPort(_, error) => {
                is_local_fault(error)
                    && !matches!(error.kind(), NetworkDown | NetworkUnreachable | PermissionDenied)
            }
            Self::Spawn(error) => is_shortage(error) || error.kind() == WouldBlock,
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
