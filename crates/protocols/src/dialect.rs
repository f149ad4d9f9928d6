//! What a follower needs of one protocol.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::cursor::Cursor;
use crate::timing::Timing;
use crate::{Peer, Readiness};

/// How far a connection has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The server has yet to show that it speaks the protocol.
    #[default]
    Opening,
    /// The client can be asked to leave.
    Open,
    /// The move has begun, and can no longer be called off.
    Finishing,
    /// The client has been told that nothing more will come.
    Closed,
    /// The client is never asked: a peer is ending the connection itself, or has switched to another protocol.
    Passing,
    /// The bytes are not those of the protocol.
    Foreign,
}

/// Bytes of the follower's own, which go to a peer at a frame boundary.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Insertion {
    /// What to send. This is empty if the output merely ends.
    pub bytes: Vec<u8>,
    /// Whether the output to that peer ends after them.
    pub ends_output: bool,
}

impl Insertion {
    /// Whether it leaves the stream as it is.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && !self.ends_output
    }

    /// Puts `next` after it.
    pub fn append(&mut self, next: Self) {
        self.bytes.extend(next.bytes);
        self.ends_output |= next.ends_output;
    }
}

/// The rules of one protocol. In each method, `source` names a direction: the bytes that this peer sends, and the
/// insertions among them.
pub(crate) trait Dialect {
    fn phase(&self) -> Phase;

    /// The readiness in [`Phase::Open`].
    fn readiness(&self) -> Readiness;

    /// Reads from the start of `bytes`, which are not empty, and returns how many it has read: one at least, and none
    /// beyond the end of a frame.
    fn read(&mut self, source: Peer, bytes: &[u8], timing: &Timing) -> usize;

    /// The position among the frames of `source`, if nothing in the rest of the present payload is of interest.
    fn opaque_cursor(&mut self, source: Peer) -> Option<&mut Cursor>;

    /// Whether `next`, the byte to be read next, is kept from the other peer.
    fn drops(&self, source: Peer, next: u8, timing: &Timing) -> bool;

    /// From when on an insertion is to be made right after the bytes that have been read. `None` if none can be.
    fn insertion_due_at(&self, source: Peer, timing: &Timing) -> Option<Instant>;

    /// Makes the insertion that is due.
    fn insert(&mut self, source: Peer) -> Insertion;

    /// Whether its frames are still read.
    fn is_following(&self) -> bool {
        matches!(self.phase(), Phase::Opening | Phase::Open | Phase::Finishing)
    }

    /// Reads as [`Self::read`] does, or all of `bytes` once frames no longer matter.
    fn advance(&mut self, source: Peer, bytes: &[u8], timing: &Timing) -> usize {
        if self.is_following() { self.read(source, bytes, timing) } else { bytes.len() }
    }

    fn read_all(&mut self, source: Peer, mut bytes: &[u8], timing: &Timing) {
        while !bytes.is_empty() {
            bytes = &bytes[self.advance(source, bytes, timing)..];
        }
    }
}
