//! Why a session stays on its server.

use serde::{Deserialize, Serialize};

/// Why a session cannot move. Its text completes "it is pinned because".
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the text of each reason documents it")]
pub enum Pin {
    #[error("its TLS ends at the server, not at the listener")]
    Encrypted,
    #[error("it is a replication or monitoring connection")]
    Replication,
    #[error("it has sent or been sent something that the listener cannot follow")]
    Unfollowed,
    #[error("the listener does not know its password")]
    NoPassword,
    #[error("its state is too large to carry")]
    TooLarge,

    #[error("it has temporary objects")]
    TemporaryObjects,
    #[error("it has an open cursor")]
    Cursor,
    #[error("it listens for notifications")]
    Listening,
    #[error("it holds an advisory lock")]
    AdvisoryLock,
    #[error("it has a current value of a sequence")]
    SequenceValue,
    #[error("it has set a setting whose name is computed")]
    ComputedSetting,
    #[error("it has used {0}")]
    Used(String),
    #[error("it may have run {0}, which leaves state that cannot be read")]
    Routine(String),
    #[error("one of its prepared statements would not mean the same if it were prepared again")]
    PreparedStatement,

    #[error("it has subscribed to messages")]
    Subscribed,
    #[error("it tracks keys for a cache of its own")]
    Tracking,
    #[error("it uses a script that the listener has not seen and the other server lacks")]
    Script,

    #[error("its transaction or its blocking command has not ended")]
    Busy,
    #[error("its state cannot be read: {0}")]
    Unreadable(String),
    #[error("the other server has yet to catch up with what it has seen")]
    Behind,
    #[error("the other server may lack writes that it has seen")]
    Diverged,
    #[error("the other server is no primary")]
    NoPrimary,
    #[error("no other server has taken it: {0}")]
    Refused(String),
}

impl Pin {
    /// Whether another try may succeed although the session has run nothing since.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Behind | Self::NoPrimary | Self::Refused(_))
    }

    /// Whether only the session's own next request could end it.
    pub(super) fn is_session_state(&self) -> bool {
        matches!(self, Self::TemporaryObjects | Self::Cursor | Self::Listening | Self::AdvisoryLock)
    }
}
