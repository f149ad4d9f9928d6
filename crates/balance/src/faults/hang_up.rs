//! Passive health checking of plain streams: tells a server that turns a stream away from one that serves it
//! quickly.
//!
//! A full or broken program often accepts, perhaps writes an error, and hangs up, as Redis does at `maxclients`. It
//! passes a port check and has the fewest connections, so it would draw every new one. No protocol is parsed here.
//! The sign is that the server never reads what the client sends, and that shows in the order of events during a
//! stream's first second. The server has **hung up** if it
//!
//! - ends the stream without having answered the client, while the client has not ended it, or
//! - resets the stream, as its kernel does when the client's first request is left unread.
//!
//! An error looks like any short exchange if the program reads the request first, or if clients only read and leave.
//! Only an active health check finds those.

use std::time::{Duration, Instant};

/// A stream that lasts this long has been served.
pub(crate) const SERVED_AFTER: Duration = Duration::from_secs(1);

/// What happens on a stream, as its client's side sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamEvent {
    /// Bytes have gone to the server.
    Sent,
    /// Bytes have come from it.
    Received,
    /// The client has ended its output.
    ClientEnded,
    /// The server has ended its output.
    ServerEnded,
    /// The server has reset the stream, as its kernel does for bytes that nobody will read.
    Reset,
    /// The stream is over.
    Closed,
}

/// How a server has treated a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamOutcome {
    /// The server has answered the client.
    Served,
    /// The server wrote first, and the client closed the stream without being answered. That proves nothing.
    Greeted,
    /// The server has hung up at once.
    HungUp {
        /// Whether the server wrote anything, be that an error or all that its protocol has to say.
        has_written: bool,
    },
}

/// Watches the first second of one stream.
#[derive(Debug)]
pub struct HangUpDetector {
    began: Instant,
    /// Bytes that arrive sooner than this after the client's first bytes crossed them on the way, and are no answer.
    soonest_answer: Duration,
    stage: Stage,
    has_client_ended: bool,
    has_written: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Quiet,
    Asked(Instant),
    Answered,
    Decided,
}

impl HangUpDetector {
    /// A detector for a stream that has opened `now`, on a network whose round trip is at least `soonest_answer`.
    pub fn new(soonest_answer: Duration, now: Instant) -> Self {
        Self {
            began: now,
            soonest_answer,
            stage: Stage::Quiet,
            has_client_ended: false,
            has_written: false,
        }
    }

    /// A detector that gives no outcome, for a stream that is past its first second.
    pub fn finished(now: Instant) -> Self {
        Self { stage: Stage::Decided, ..Self::new(Duration::ZERO, now) }
    }

    /// Whether the server's bytes may still turn out to be an error, which a reset would show.
    pub fn awaits_reset(&self, now: Instant) -> bool {
        self.stage == Stage::Answered && now < self.began + SERVED_AFTER
    }

    /// Whether the client has ended its output.
    pub fn has_client_ended(&self) -> bool {
        self.has_client_ended
    }

    /// Records an event, and returns the outcome if this event decides it. A stream has one outcome at most.
    pub fn note(&mut self, event: StreamEvent, now: Instant) -> Option<StreamOutcome> {
        use Stage::{Answered, Asked, Decided, Quiet};
        use StreamEvent::{ClientEnded, Closed, Received, Reset, Sent, ServerEnded};
        self.has_client_ended |= event == ClientEnded;
        self.has_written |= event == Received;
        let hung_up = StreamOutcome::HungUp { has_written: self.has_written };
        let (stage, outcome) = match (self.stage, event) {
            (Decided, _) => return None,
            _ if now >= self.began + SERVED_AFTER => (Decided, None),
            (Quiet, Sent) => (Asked(now), None),
            (Asked(at), Received) if now >= at + self.soonest_answer => (Answered, None),
            // Until one of these events, the answer may be an error that the server wrote without reading.
            (Answered, Sent | Closed) => (Decided, Some(StreamOutcome::Served)),
            (_, Reset) => (Decided, Some(hung_up)),
            (Quiet | Asked(_), ServerEnded) if !self.has_client_ended => (Decided, Some(hung_up)),
            (_, Closed) if self.has_written => (Decided, Some(StreamOutcome::Greeted)),
            (stage, _) => (stage, None),
        };
        self.stage = stage;
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::StreamEvent::{ClientEnded, Closed, Received, Reset, Sent, ServerEnded};
    use super::StreamOutcome::{Greeted, HungUp, Served};
    use super::*;

    /// The outcomes on events that come `gap` milliseconds apart, where no answer can come within 5.
    fn outcomes(gap: u64, events: &[StreamEvent]) -> Vec<StreamOutcome> {
        let began = Instant::now();
        let gap = Duration::from_millis(gap);
        let mut detector = HangUpDetector::new(Duration::from_millis(5), began);
        let timed = events.iter().chain([&Closed]).zip(1..);
        timed.filter_map(|(event, step)| detector.note(*event, began + gap * step)).collect()
    }

    #[test]
    fn a_server_that_never_takes_the_request_in_has_hung_up() {
        for events in [
            &[ServerEnded][..],
            &[Sent, ServerEnded],
            &[Sent, ClientEnded, Reset],
            &[Received, ServerEnded],
            &[Sent, Received, Reset],
            &[Sent, Received, ServerEnded, ClientEnded, Reset],
        ] {
            let has_written = events.contains(&Received);
            assert_eq!(outcomes(10, events), [HungUp { has_written }], "{events:?}");
        }
        assert_eq!(outcomes(1, &[Sent, Received, ServerEnded]), [HungUp { has_written: true }]);
    }

    #[test]
    fn a_short_exchange_is_served_whoever_ends_it() {
        for events in [
            &[Sent, Received, ServerEnded][..],
            &[Sent, ClientEnded, Received, ServerEnded],
            &[Received, Sent, Received, ClientEnded],
            &[Sent, Received, ServerEnded, Sent, Reset],
        ] {
            assert_eq!(outcomes(10, events), [Served], "{events:?}");
        }
    }

    #[test]
    fn a_client_that_gives_up_and_an_end_that_comes_late_are_no_hang_up() {
        assert_eq!(outcomes(10, &[Sent, ClientEnded, ServerEnded]), []);
        assert_eq!(outcomes(10, &[Received, ClientEnded, ServerEnded]), [Greeted]);
        assert_eq!(outcomes(600, &[Sent, Reset]), []);
    }
}
