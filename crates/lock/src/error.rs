use zklb_net::ParseError;
use zklb_zk::{Error as ZkError, ZooKeeper};

/// Why a lock was not taken, or a guard could not act.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A path or a connect string is malformed.
    #[error(transparent)]
    Parse(#[from] ParseError),
    /// An argument makes no sense, for this reason.
    #[error("{0}")]
    Invalid(&'static str),
    /// ZooKeeper did not answer in time.
    #[error("no ZooKeeper answers at {ensemble}")]
    #[non_exhaustive]
    Unreachable {
        /// The connect string.
        ensemble: String,
    },
    /// The ensemble will not take our password or certificate, or we will not take its certificate.
    #[error("no session with ZooKeeper at {ensemble}: {cause}")]
    #[non_exhaustive]
    Rejected {
        /// The connect string.
        ensemble: String,
        /// Whose password or certificate was refused, and why.
        cause: String,
    },
    /// An ACL forbids it.
    #[error("ZooKeeper refuses {path}: {cause}")]
    #[non_exhaustive]
    Denied {
        /// The lock's path, or that of a write.
        path: String,
        /// The likely cause, given our credentials.
        cause: String,
    },
    /// Another library or recipe uses the path, and would not wait for us.
    #[error("{path} has a contender {node:?} of {theirs}, which would not wait for ours; {advice}")]
    #[non_exhaustive]
    OtherNaming {
        /// The lock's path.
        path: String,
        /// The contender's node.
        node: String,
        /// The library and the recipe that the contender belongs to, such as "Curator's mutex".
        theirs: &'static str,
        /// What to change in order to share the path, or to avoid it.
        advice: &'static str,
    },
    /// With kazoo's naming, the semaphore's folder holds another number of permits.
    #[error(
        "the semaphore {path} has a count of {stored}, not {permits}; use that count, or set the znode's data to {permits}"
    )]
    #[non_exhaustive]
    PermitsMismatch {
        /// The semaphore's path.
        path: String,
        /// The number in the folder.
        stored: usize,
        /// The number that was asked for.
        permits: usize,
    },
    /// The path has had 2^31 contenders, and ZooKeeper can no longer put new ones in order.
    #[error("{path} has run out of sequence numbers; delete it while nobody holds it")]
    #[non_exhaustive]
    SequenceExhausted {
        /// The lock's path.
        path: String,
    },
    /// The lock is no longer held. A write that ends this way did not take effect.
    #[error("the lock is lost")]
    Lost,
    /// The lock was lost while a write was unanswered. If it took effect, it did so under the lock.
    #[error("the lock was lost before ZooKeeper confirmed the write")]
    Unconfirmed,
    /// The session has been closed by its owner.
    #[error("the ZooKeeper session is closed")]
    Closed,
    /// ZooKeeper refused for another reason.
    #[error("ZooKeeper refuses {path}: {cause}")]
    #[non_exhaustive]
    Refused {
        /// The lock's path, or that of a write.
        path: String,
        /// What ZooKeeper said.
        cause: String,
    },
}

impl Error {
    pub(crate) fn from_zookeeper(zk: &ZooKeeper, error: ZkError, path: impl ToString) -> Self {
        let path = path.to_string();
        let cause = zk.explain(&error);
        match error {
            ZkError::ClientClosed => Self::Closed,
            ZkError::NoAuth | ZkError::AuthFailed => Self::Denied { path, cause },
            _ => Self::Refused { path, cause },
        }
    }

    pub(crate) fn unreachable(zk: &ZooKeeper) -> Self {
        let ensemble = zk.ensemble().to_string();
        match zk.rejection() {
            Some(cause) => Self::Rejected { ensemble, cause },
            None => Self::Unreachable { ensemble },
        }
    }
}
