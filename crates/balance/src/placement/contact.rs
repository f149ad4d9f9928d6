//! How far a forwarder is and how lately it has answered. That decides whether spare connections to it are worth
//! keeping, and whether a client's first bytes may go ahead of the welcome.
//!
//! Such bytes tie the connection to the forwarder, so one that has frozen would cost the client more than time. They
//! are sent only while its answers keep coming. A freeze then catches only the connections of its first moments, which
//! fare like those that opened just before it.

use std::time::{Duration, Instant};

/// Below this round trip there is too little to save.
const FAR: Duration = Duration::from_millis(1);
/// The same for a port on loopback, which is far only if it is a tunnel. A busy machine can make it seem a few
/// milliseconds away.
const FAR_ON_LOOPBACK: Duration = Duration::from_millis(10);
/// An answer is overdue after two round trips and this much.
const SLACK: Duration = Duration::from_millis(10);

/// The questions to one forwarder and its answers, on any connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contact {
    /// The quickest answer so far.
    round_trip: Option<Duration>,
    answered_at: Option<Instant>,
    /// When the first question since that answer was asked.
    asked_at: Option<Instant>,
}

impl Contact {
    /// How often a forwarder must be asked for it to stay [responsive](Self::is_responsive).
    pub const ASK_EVERY: Duration = Duration::from_millis(250);

    /// Records that a hello or a ping has been sent.
    pub fn asked(&mut self, now: Instant) {
        self.asked_at.get_or_insert(now);
    }

    /// Records the answer to a question that was asked at the time `asked_at`.
    pub fn answered(&mut self, asked_at: Instant, now: Instant) {
        let took = now - asked_at;
        let round_trip = self.round_trip.map_or(took, |quickest| quickest.min(took));
        *self = Self { round_trip: Some(round_trip), answered_at: Some(now), asked_at: None };
    }

    /// Whether the forwarder is far enough for spares. One on another host is taken to be, until it has answered.
    pub fn is_far(&self, is_on_loopback: bool) -> bool {
        let far = if is_on_loopback { FAR_ON_LOOPBACK } else { FAR };
        self.round_trip.map_or(!is_on_loopback, |round_trip| round_trip >= far)
    }

    /// Whether a question has waited for longer than an answer takes.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.asked_at.is_some_and(|at| now > at + self.patience())
    }

    /// Whether it has answered within the last moments, and owes no answer.
    pub fn is_responsive(&self, now: Instant) -> bool {
        let is_recent = |at| now <= at + Self::ASK_EVERY + self.patience();
        self.answered_at.is_some_and(is_recent) && !self.is_overdue(now)
    }

    fn patience(&self) -> Duration {
        self.round_trip.unwrap_or_default() * 2 + SLACK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forwarder_is_responsive_only_between_its_answer_and_a_silence() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut contact = Contact::default();
        assert!(!contact.is_responsive(start) && contact.is_far(false) && !contact.is_far(true));

        contact.answered(at(0), at(20));
        assert_eq!([320, 321].map(|ms| contact.is_responsive(at(ms))), [true, false]);
        contact.asked(at(30));
        contact.asked(at(70));
        assert_eq!([80, 81].map(|ms| contact.is_responsive(at(ms))), [true, false]);

        contact.answered(at(100), at(105));
        contact.answered(at(100), at(200));
        assert_eq!(
            [false, true].map(|is_on_loopback| contact.is_far(is_on_loopback)),
            [true, false]
        );
    }
}
