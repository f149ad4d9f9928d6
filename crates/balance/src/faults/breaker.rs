//! One client's [circuit breaker] for one server.
//!
//! Three things open it: too many failed calls in a sliding window, failed dials in a row, and streams in a row that
//! the server [hangs up on](super::hang_up). After a pause it is half open and allows one trial, of the kind that
//! opened it:
//!
//! - Calls belong to sessions, and an open breaker sends the sessions away. So the trial of calls has two parts: one
//!   session is let back in, and one call is let through. (The session decides which calls have failed. A late one
//!   counts once its server has had it for half of the timeout.)
//! - The trial of dials is a dial.
//! - The trial of streams is a stream that the server does not hang up on.
//!
//! A trial that has no outcome is granted again after the next pause. The [roster](crate::Roster) ignores all
//! breakers while they would shut out every server.
//!
//! [circuit breaker]: https://martinfowler.com/bliki/CircuitBreaker.html

use std::fmt;
use std::mem;
use std::time::{Duration, Instant};

use crate::faults::hang_up::SERVED_AFTER;
use crate::faults::window::{Sum, Window};

/// When breakers open, and for how long.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BreakerRules {
    /// The fraction of calls that must fail to open a breaker.
    pub threshold: f64,
    /// The fewest calls in the window for the threshold to apply.
    pub calls: u32,
    /// How far back calls count.
    pub window: Duration,
    /// How many failed dials in a row open a breaker. As many hang-ups in a row do the same.
    pub dials: u32,
    /// How long a breaker stays open before it allows a trial.
    pub pause: Duration,
}

impl Default for BreakerRules {
    fn default() -> Self {
        let window = Duration::from_secs(10);
        let pause = Duration::from_secs(5);
        Self { threshold: 0.5, calls: 20, window, dials: 3, pause }
    }
}

/// Whether a breaker is automatic or forced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BreakerMode {
    /// The outcomes of calls and dials open and close the breaker.
    #[default]
    Auto,
    /// The breaker is forced open.
    Open,
    /// The breaker is forced closed.
    Closed,
}

/// Whether a client uses a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerState {
    /// The client uses the server.
    Closed,
    /// The client sends the server no new session, and moves its sessions away.
    Open,
    /// The client uses the server for one trial.
    HalfOpen,
}

impl fmt::Display for BreakerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Closed => "closed",
            Self::Open => "open",
            Self::HalfOpen => "half_open",
        })
    }
}

/// Which of its waiting calls a session may send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permit {
    /// The session may send all its calls.
    All,
    /// The session may send its first call, as the trial.
    One,
    /// The session must wait until the trial has ended.
    Later,
    /// The breaker is open, and the session may send no call.
    Denied,
}

/// A batch of calls to one server that have ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcomes {
    /// How many calls there were.
    pub calls: u32,
    /// How many of the calls count as failures of the server.
    pub failures: u32,
    /// When the last of the calls was sent.
    pub sent_at: Instant,
    /// The round trip of one of the calls. Errors are left out, since a server that fails fast would seem quick.
    pub round_trip: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Closed,
    Open,
    /// `session` and `call` are true until that part of the trial has been used. The trial's session may stay idle
    /// or its call may hang, so both are granted again after a pause.
    HalfOpen {
        granted: Instant,
        session: bool,
        call: bool,
    },
}

impl Phase {
    fn trial(granted: Instant) -> Self {
        Self::HalfOpen { granted, session: true, call: true }
    }
}

#[derive(Debug)]
pub(crate) struct Breaker {
    mode: BreakerMode,
    phase: Phase,
    /// When the phase began. Calls that were sent earlier are ignored.
    since: Instant,
    calls: Box<Window>,
    failed_dials: u32,
    /// Whether failed dials opened the breaker, so that a successful dial may close it.
    opened_by_dials: bool,
    /// How many streams in a row the server has hung up on. It stays at 1 while no other server does better.
    hang_ups: u32,
    /// When the first stream after the last hang-up was opened.
    stream_open_since: Option<Instant>,
    has_served: bool,
    /// Whether the server wrote anything on the last stream that had an outcome.
    pub(crate) has_written: bool,
}

impl Breaker {
    pub(crate) fn new(mode: BreakerMode, since: Instant) -> Self {
        let phase = if mode == BreakerMode::Open { Phase::Open } else { Phase::Closed };
        Self {
            mode,
            phase,
            since,
            calls: Box::default(),
            failed_dials: 0,
            opened_by_dials: false,
            hang_ups: 0,
            stream_open_since: None,
            has_served: false,
            has_written: false,
        }
    }

    pub(crate) fn mode(&self) -> BreakerMode {
        self.mode
    }

    pub(crate) fn state(&self) -> BreakerState {
        match self.phase {
            Phase::Closed => BreakerState::Closed,
            Phase::Open => BreakerState::Open,
            Phase::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    /// Grants a trial once the pause has passed.
    pub(crate) fn tick(&mut self, rules: &BreakerRules, now: Instant) {
        match self.phase {
            Phase::Open if now >= self.since + rules.pause => self.end_pause(now),
            Phase::HalfOpen { granted, .. } if now >= granted + rules.pause => {
                self.phase = Phase::trial(now);
            }
            _ => {}
        }
    }

    /// Makes an open breaker half open at once.
    pub(crate) fn end_pause(&mut self, now: Instant) {
        if let Phase::Open = self.phase {
            self.enter(Phase::trial(now), now);
        }
    }

    pub(crate) fn admits_session(&self) -> bool {
        matches!(self.phase, Phase::Closed | Phase::HalfOpen { session: true, .. })
    }

    pub(crate) fn admit_session(&mut self) {
        if let Phase::HalfOpen { session, .. } = &mut self.phase {
            *session = false;
        }
    }

    pub(crate) fn permit(&mut self) -> Permit {
        match &mut self.phase {
            Phase::Closed => Permit::All,
            Phase::Open => Permit::Denied,
            Phase::HalfOpen { call, .. } => {
                if mem::take(call) {
                    Permit::One
                } else {
                    Permit::Later
                }
            }
        }
    }

    pub(crate) fn called(&mut self, outcomes: Outcomes, rules: &BreakerRules, now: Instant) {
        let new = Sum { all: outcomes.calls.into(), marked: outcomes.failures.into() };
        let is_failing = match self.phase {
            _ if outcomes.sent_at < self.since => return,
            Phase::Open => return,
            Phase::HalfOpen { .. } if new.marked == 0 => return self.enter(Phase::Closed, now),
            Phase::HalfOpen { .. } => true,
            Phase::Closed => {
                let Sum { all, marked } = self.calls.add(new, rules.window, now);
                all >= rules.calls.into()
                    && marked > 0
                    && marked as f64 / all as f64 >= rules.threshold
            }
        };
        if is_failing {
            self.opened_by_dials = false;
            self.enter(Phase::Open, now);
        }
    }

    pub(crate) fn dial_failed(&mut self, rules: &BreakerRules, now: Instant) {
        self.failed_dials = self.failed_dials.saturating_add(1);
        match self.phase {
            Phase::Closed if self.failed_dials >= rules.dials => self.opened_by_dials = true,
            Phase::HalfOpen { .. } => {}
            _ => return,
        }
        self.enter(Phase::Open, now);
    }

    /// Records a successful dial. It closes only a breaker that dials opened, since a server whose calls fail may
    /// still shake hands. A session that has `landed` there as a last resort closes it even during the pause.
    pub(crate) fn dial_answered(&mut self, landed: bool, now: Instant) {
        self.failed_dials = 0;
        if landed && self.hang_ups > 0 {
            self.stream_open_since.get_or_insert(now);
        }
        if (landed || matches!(self.phase, Phase::HalfOpen { .. }))
            && mem::take(&mut self.opened_by_dials)
        {
            self.enter(Phase::Closed, now);
        }
    }

    /// Records that the server has hung up on a stream. That counts only if the server `is_outlier`. When all
    /// servers do it, it is the protocol's normal course or the client's fault.
    pub(crate) fn hung_up(&mut self, is_outlier: bool, rules: &BreakerRules, now: Instant) {
        if is_outlier || self.state() != BreakerState::Open {
            self.hang_ups = if is_outlier { self.hang_ups.saturating_add(1) } else { 1 };
        }
        self.stream_open_since = None;
        match self.phase {
            Phase::HalfOpen { .. } if !is_outlier => self.enter(Phase::Closed, now),
            Phase::Closed if !self.keeps_hanging_up(rules) || !is_outlier => {}
            Phase::Open => {}
            Phase::Closed | Phase::HalfOpen { .. } => self.enter(Phase::Open, now),
        }
    }

    /// Whether the server has hung up on enough streams in a row to open the breaker.
    fn keeps_hanging_up(&self, rules: &BreakerRules) -> bool {
        self.hang_ups >= rules.dials
    }

    /// Whether hang-ups have opened the breaker, and it has not closed since.
    pub(crate) fn is_open_for_hang_ups(&self, rules: &BreakerRules) -> bool {
        self.keeps_hanging_up(rules) && self.state() != BreakerState::Closed
    }

    /// Opens the breaker as hang-ups would.
    pub(crate) fn open_for_hang_ups(&mut self, rules: &BreakerRules, now: Instant) {
        self.hang_ups = rules.dials;
        self.enter(Phase::Open, now);
    }

    /// Whether failed dials have opened the breaker, and it has not closed since.
    pub(crate) fn is_open_for_dials(&self) -> bool {
        self.opened_by_dials && self.state() != BreakerState::Closed
    }

    /// Opens the breaker as failed dials would.
    pub(crate) fn open_for_dials(&mut self, now: Instant) {
        self.opened_by_dials = true;
        self.enter(Phase::Open, now);
    }

    /// Closes the breaker if hang-ups opened it.
    pub(crate) fn close_after_hang_ups(&mut self, rules: &BreakerRules, now: Instant) {
        if self.is_open_for_hang_ups(rules) && !self.opened_by_dials {
            self.enter(Phase::Closed, now);
        }
    }

    /// Whether a stream opened since the last hang-up is old enough to count as served.
    pub(crate) fn has_lasting_stream(&self, now: Instant) -> bool {
        self.stream_open_since.is_some_and(|opened| now >= opened + SERVED_AFTER)
    }

    pub(crate) fn served(&mut self, now: Instant) {
        if self.hang_ups > 0 && self.state() == BreakerState::HalfOpen {
            self.enter(Phase::Closed, now);
        }
        // A stream from before the breaker opened must not replace the trial.
        if self.state() == BreakerState::Closed {
            self.hang_ups = 0;
            self.has_served = true;
        }
        self.stream_open_since = None;
    }

    /// Whether the server has served a stream, and has hung up on none since.
    pub(crate) fn is_proven(&self) -> bool {
        self.hang_ups == 0 && self.has_served
    }

    /// Whether the server is known to answer its streams, or to keep some open as `connections`.
    pub(crate) fn serves_streams(&self, connections: u32) -> bool {
        self.hang_ups == 0 && (self.has_served || connections > 0)
    }

    fn enter(&mut self, phase: Phase, now: Instant) {
        if self.mode == BreakerMode::Auto {
            self.phase = phase;
            self.since = now;
            *self.calls = Window::default();
        }
    }
}

#[cfg(test)]
mod tests;
