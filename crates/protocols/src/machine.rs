//! What a relay needs of the state machine that its bytes pass through.

use std::time::Instant;

use crate::{Follower, Insertion, Peer};

/// Takes bytes for the other peer, and what is to follow them.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8], Insertion);

/// A protocol's state machine for one connection. It sees both directions, and decides what passes.
pub trait Machine {
    /// Takes all of the next `bytes` from `source`, and gives `sink` what is to reach the other peer. Call it with no
    /// bytes when [output is due](Self::output_due_at).
    fn pass_all(&mut self, source: Peer, bytes: &[u8], now: Instant, sink: Sink<'_>);

    /// How many of the next bytes from `source` it would pass on unchanged without a look at them. Those may bypass
    /// it, if it is told to [skip](Self::skip) them.
    fn opaque_length(&mut self, source: Peer) -> usize;

    /// Takes in that so many [opaque](Self::opaque_length) bytes from `source` have passed.
    fn skip(&mut self, source: Peer, length: usize, now: Instant);

    /// The time from which it has something to send among the bytes from `source`, unless more of those come first.
    fn output_due_at(&self, source: Peer) -> Option<Instant>;

    /// When the connection is to be closed in order, because its client has had the last goodbye and has not hung up.
    fn closes_at(&self) -> Option<Instant> {
        None
    }

    /// Whether it holds bytes from `source` back, so that no more should be read from there.
    fn holds(&self, _source: Peer) -> bool {
        false
    }

    /// Takes in that the connection to the server has ended, and returns whether the client's can go on without it.
    fn outlasts_server(&mut self) -> bool {
        false
    }
}

impl Machine for Follower {
    fn pass_all(&mut self, source: Peer, bytes: &[u8], now: Instant, sink: Sink<'_>) {
        self.pass(source, bytes, now, |passed, insertion| {
            sink(passed, insertion);
            passed.len()
        });
    }

    fn opaque_length(&mut self, source: Peer) -> usize {
        self.opaque_payload(source).map_or(0, |left| usize::try_from(*left).unwrap_or(usize::MAX))
    }

    fn skip(&mut self, source: Peer, length: usize, now: Instant) {
        if let Some(left) = self.opaque_payload(source) {
            *left = left.saturating_sub(length as u64);
            self.timing.active_at = now;
        }
    }

    fn output_due_at(&self, source: Peer) -> Option<Instant> {
        self.insertion_due_at(source)
    }

    fn closes_at(&self) -> Option<Instant> {
        self.closes_at()
    }
}
