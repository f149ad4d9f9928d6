//! A position in a sequence of frames, each of which is a header and a payload.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Cursor {
    pub(crate) header: Header,
    /// How many bytes of the current frame's payload are still to come.
    pub(crate) payload_left: u64,
}

impl Cursor {
    pub(crate) fn is_between_frames(&self) -> bool {
        self.header.length == 0 && self.payload_left == 0
    }

    /// Moves past the payload at the start of `bytes`, and returns its length. `None` if a header comes next.
    pub(crate) fn skip_payload(&mut self, bytes: &[u8]) -> Option<usize> {
        let skipped = self.payload_left.min(bytes.len() as u64);
        self.payload_left -= skipped;
        (skipped > 0).then_some(skipped as usize)
    }

    /// The header is complete, and is followed by a payload of `length` bytes.
    pub(crate) fn begin_payload(&mut self, length: u64) {
        self.header.length = 0;
        self.payload_left = length;
    }
}

/// The part of a frame's header that has come so far. It has room for all that any protocol here needs of one.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Header {
    bytes: [u8; 10],
    length: usize,
}

impl Header {
    /// Adds `byte`, and returns the header so far.
    pub(crate) fn push(&mut self, byte: u8) -> &[u8] {
        let index = self.length.min(self.bytes.len() - 1);
        self.bytes[index] = byte;
        self.length = index + 1;
        &self.bytes[..self.length]
    }
}
