//! Telling a server that turns a stream away from one that serves it quickly, by the order of events alone.
//!
//! A full or broken program often accepts, perhaps writes an error, and hangs up. It then has the fewest
//! connections, and would draw every new one. What gives it away is that it never takes in what the client says.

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
    /// The server has.
    ServerEnded,
    /// The server has reset the stream, as its kernel does for bytes that nobody will read.
    Reset,
    /// The stream is over.
    Closed,
}

/// What a server has made of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamOutcome {
    /// It has answered.
    Served,
    /// It has spoken first, and the client has left it at that.
    Greeted,
    /// It has hung up at once.
    HungUp {
        /// Whether it wrote anything, be that an error or all that its protocol has to say.
        has_spoken: bool,
    },
}

/// The first moments of one stream.
#[derive(Debug)]
pub struct HangUpDetector {
    began: Instant,
    /// Bytes that come sooner after the client's first have crossed those, and are no answer.
    soonest_answer: Duration,
    stage: Stage,
    has_client_ended: bool,
    has_spoken: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Quiet,
    Asked(Instant),
    Answered,
    Judged,
}

impl HangUpDetector {
    /// Of a stream that has opened `now`, on a network whose round trip is `soonest_answer` at least.
    pub fn new(soonest_answer: Duration, now: Instant) -> Self {
        Self {
            began: now,
            soonest_answer,
            stage: Stage::Quiet,
            has_client_ended: false,
            has_spoken: false,
        }
    }

    /// Of a stream that is past its first moments, and gives no verdict.
    pub fn finished(now: Instant) -> Self {
        Self { stage: Stage::Judged, ..Self::new(Duration::ZERO, now) }
    }

    /// Whether a reset would still give a verdict, and the stream cannot have ended in order.
    pub fn awaits_reset(&self) -> bool {
        self.stage == Stage::Answered && !self.has_client_ended
    }

    /// Takes in an event. One of a stream's events at most gives a verdict.
    pub fn note(&mut self, event: StreamEvent, now: Instant) -> Option<StreamOutcome> {
        use Stage::{Answered, Asked, Judged, Quiet};
        use StreamEvent::{ClientEnded, Closed, Received, Reset, Sent, ServerEnded};
        self.has_client_ended |= event == ClientEnded;
        self.has_spoken |= event == Received;
        let hung_up = StreamOutcome::HungUp { has_spoken: self.has_spoken };
        let (stage, verdict) = match (self.stage, event) {
            (Judged, _) => return None,
            _ if now >= self.began + SERVED_AFTER => (Judged, None),
            (Quiet, Sent) => (Asked(now), None),
            (Asked(at), Received) if now >= at + self.soonest_answer => (Answered, None),
            // Until then the answer may turn out to be an error that was written without reading.
            (Answered, Sent | Closed) => (Judged, Some(StreamOutcome::Served)),
            (_, Reset) => (Judged, Some(hung_up)),
            (Quiet | Asked(_), ServerEnded) if !self.has_client_ended => (Judged, Some(hung_up)),
            (_, Closed) if self.has_spoken => (Judged, Some(StreamOutcome::Greeted)),
            (stage, _) => (stage, None),
        };
        self.stage = stage;
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::StreamEvent::{ClientEnded, Closed, Received, Reset, Sent, ServerEnded};
    use super::StreamOutcome::{Greeted, HungUp, Served};
    use super::*;

    /// The verdicts on events that come `gap` milliseconds apart, where no answer can come within 5.
    fn verdicts(gap: u64, events: &[StreamEvent]) -> Vec<StreamOutcome> {
        let began = Instant::now();
        let gap = Duration::from_millis(gap);
        let mut opening = HangUpDetector::new(Duration::from_millis(5), began);
        let timed = events.iter().chain([&Closed]).zip(1..);
        timed.filter_map(|(event, step)| opening.note(*event, began + gap * step)).collect()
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
            let has_spoken = events.contains(&Received);
            assert_eq!(verdicts(10, events), [HungUp { has_spoken }], "{events:?}");
        }
        assert_eq!(verdicts(1, &[Sent, Received, ServerEnded]), [HungUp { has_spoken: true }]);
    }

    #[test]
    fn a_short_exchange_is_served_whoever_ends_it() {
        for events in [
            &[Sent, Received, ServerEnded][..],
            &[Sent, ClientEnded, Received, ServerEnded],
            &[Received, Sent, Received, ClientEnded],
            &[Sent, Received, ServerEnded, Sent, Reset],
        ] {
            assert_eq!(verdicts(10, events), [Served], "{events:?}");
        }
    }

    #[test]
    fn a_client_that_gives_up_and_an_end_that_comes_late_are_no_hang_up() {
        assert_eq!(verdicts(10, &[Sent, ClientEnded, ServerEnded]), []);
        assert_eq!(verdicts(10, &[Received, ClientEnded, ServerEnded]), [Greeted]);
        assert_eq!(verdicts(600, &[Sent, Reset]), []);
    }
}
