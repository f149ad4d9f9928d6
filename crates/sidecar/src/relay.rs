//! Joins two sockets, so that each peer sees what it would see if it were connected to the other.
//!
//! An end of input passes on as one, and the other direction goes on. A failure passes on as a reset,
//! after the bytes that came before it.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use bytes::Bytes;
use mio::event::Event;

use crate::end::End;
use crate::flow::{Break, Flow, Halt};
use crate::keepalive::Keepalive;
use crate::pump::{Job, Next, Turn};
use crate::relaying::Relaying;

/// How long a peer gets to take the last bytes of one that has failed.
const LINGER: Duration = Duration::from_secs(2);

/// Whatever a stream keeps while it lasts.
pub(crate) trait Tether: Send + 'static {
    /// Once it does not, no more bytes pass, and both peers are reset by the pump's next review.
    fn holds(&self) -> bool;
}

#[derive(Clone, Copy)]
struct Failure {
    side: usize,
    cause: ErrorKind,
}

pub(crate) struct Relay<T> {
    /// Dropped first, so that a stream which is seen to be closed no longer counts.
    tether: T,
    pub(crate) ends: [End; 2],
    /// Each has the end of its own index for its source.
    flows: [Flow; 2],
    keepalive: Keepalive,
    failure: Option<(Failure, Instant)>,
}

impl<T: Tether> Relay<T> {
    /// Each end comes with what has been read from it, or is to pass for that.
    pub(crate) fn new(
        [(near, early), (far, greeting)]: [(End, Bytes); 2],
        settings: Relaying,
        tether: T,
    ) -> Self {
        let keepalive = Keepalive::new(settings.keepalive);
        Self {
            tether,
            ends: [near, far],
            flows: [early, greeting].map(Flow::new),
            keepalive,
            failure: None,
        }
    }

    fn pass(&mut self, from: usize, buffer: &mut [u8]) -> Result<Halt, Failure> {
        let [near, far] = &mut self.ends;
        let (source, sink) = if from == 0 { (near, far) } else { (far, near) };
        self.flows[from].pass(source, sink, buffer).map_err(|broken| match broken {
            Break::Source(cause) => Failure { side: from, cause },
            Break::Sink(cause) => Failure { side: 1 - from, cause },
        })
    }

    fn pass_both(&mut self, turn: &mut Turn<'_>) -> Result<Next, Failure> {
        for (side, end) in self.ends.iter_mut().enumerate() {
            end.check().map_err(|error| Failure { side, cause: error.kind() })?;
            end.flush().map_err(|cause| Failure { side, cause })?;
        }
        let mut has_more = false;
        for from in [0, 1] {
            if self.flows[from].has_ended {
                continue;
            }
            match self.pass(from, turn.buffer)? {
                Halt::Blocked => {}
                Halt::TurnIsOver => has_more = true,
                // Closing a plain socket passes the second end on.
                Halt::Ended if self.flows[1 - from].has_ended && self.ends[1 - from].is_plain() => {
                }
                Halt::Ended => self.ends[1 - from].end_output(),
            }
        }
        if self.flows.iter().all(|flow| flow.has_ended) && self.ends.iter().all(End::is_flushed) {
            self.ends.iter_mut().for_each(|end| end.is_whole = true);
            return Ok(Next::Done);
        }
        let alarm = self.keepalive.tend(
            &self.ends,
            self.flows.each_ref().map(Flow::awaits_source),
            turn.now,
        );
        Ok(if has_more { Next::Again } else { Next::Wait(alarm) })
    }

    /// What a peer sent before it failed can still be read.
    fn pass_last_bytes(
        &mut self,
        (Failure { side, cause }, until): (Failure, Instant),
        turn: &mut Turn<'_>,
    ) -> Next {
        let (flushed, passed) = (self.ends[1 - side].flush(), self.pass(side, turn.buffer));
        let survivor = &mut self.ends[1 - side];
        match passed {
            _ if turn.now >= until || flushed.is_err() => Next::Done,
            Err(failure) if failure.side != side => Next::Done,
            Ok(Halt::TurnIsOver) => Next::Again,
            Ok(Halt::Blocked) => Next::Wait(Some(until)),
            // The reset would discard it.
            _ if survivor.has_unsent() => Next::Wait(Some(until)),
            // This is the error of a peer that had ended its output before it reset.
            Ok(Halt::Ended) if cause == ErrorKind::BrokenPipe => {
                survivor.end_output();
                Next::Done
            }
            Ok(Halt::Ended) | Err(_) => Next::Done,
        }
    }
}

impl<T: Tether> Job for Relay<T> {
    fn note(&mut self, side: usize, event: &Event) {
        self.ends[side].note(event);
    }

    fn advance(&mut self, turn: &mut Turn<'_>) -> Next {
        let next = match self.failure {
            _ if !self.tether.holds() => Next::Done,
            Some(failure) => self.pass_last_bytes(failure, turn),
            None => self.pass_both(turn).unwrap_or_else(|failure| {
                self.failure = Some((failure, turn.now + LINGER));
                Next::Again
            }),
        };
        let mut ends = self.ends.iter_mut().enumerate();
        if next != Next::Done && ends.all(|(side, end)| end.watch(side, turn).is_ok()) {
            next
        } else {
            Next::Done
        }
    }
}

#[cfg(test)]
mod tests;
