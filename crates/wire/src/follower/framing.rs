//! What a follower needs to know of one protocol.

use super::{Departure, Phase};

/// Reads a protocol's frame headers, one byte at a time. It never sees a payload.
pub(super) trait Framing {
    fn take(&mut self, byte: u8) -> Verdict;

    /// Whether no header or message is under way, given that no payload is.
    fn is_between_messages(&self) -> bool;

    /// The request to leave, and the phase that follows it.
    fn depart(&mut self) -> (Departure, Phase);
}

pub(super) enum Verdict {
    More,
    /// A header is complete. So many bytes follow it, and the connection is in this phase.
    Payload(u64, Phase),
    Passing,
    Foreign,
}

/// The bytes of a header that has come in part.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Header {
    bytes: [u8; 10],
    length: usize,
}

impl Header {
    /// Adds `byte`, and returns all so far. The caller clears it by its tenth byte.
    pub(super) fn push(&mut self, byte: u8) -> &[u8] {
        self.bytes[self.length] = byte;
        self.length += 1;
        &self.bytes[..self.length]
    }

    pub(super) fn clear(&mut self) {
        self.length = 0;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.length == 0
    }
}
