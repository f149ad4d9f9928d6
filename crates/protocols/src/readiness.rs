//! What a move would cost a client, and whether that cost is allowed.

use std::time::Duration;

use crate::timing::{REST, Urgency};

/// What a move would cost the client at present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Readiness {
    /// The client cannot be asked to reconnect, or it has been asked already.
    #[default]
    Unable,
    /// A call, a reply or an acknowledgement is outstanding, and could be lost.
    Busy,
    /// Nothing is outstanding, but a move could lose something all the same.
    Lossy,
    /// A move loses nothing once the connection has been silent for a quarter of a second.
    Resting,
    /// A move loses nothing.
    Lossless,
    /// The client cannot be asked, but it would not notice if another server were put under its connection.
    Switchable,
    /// The client cannot be asked, and its session has state that no other server could be given.
    Pinned,
}

impl Readiness {
    /// Whether a client that has been `idle` for so long can be asked to reconnect, at a cost that `urgency` allows.
    pub fn allows_goodbye(self, urgency: Urgency, idle: Duration) -> bool {
        match self {
            Self::Unable | Self::Switchable | Self::Pinned => false,
            _ if urgency > Urgency::Lossless => true,
            Self::Lossless => true,
            Self::Resting => idle >= REST,
            Self::Busy | Self::Lossy => false,
        }
    }
}
