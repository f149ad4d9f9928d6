//! One client's circuit breaker for one server.
//!
//! Calls belong to sessions, and an open breaker sends the sessions away. So a trial has two parts: one
//! session is let back in, and one call is let through. A stream has no calls, so its trial is that the server
//! does not [hang up at once](super::hang_up).

use std::fmt;
use std::mem;
use std::time::{Duration, Instant};

use crate::faults::hang_up::SERVED_AFTER;
use crate::faults::window::{Sum, Window};

/// When breakers open, and for how long.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BreakerRules {
    /// The fraction of calls that must fail.
    pub threshold: f64,
    /// The fewest calls to judge by.
    pub calls: u32,
    /// How far back calls count.
    pub window: Duration,
    /// The failed dials in a row that open it too, and the streams in a row that the server hangs up on.
    pub dials: u32,
    /// The time until a trial.
    pub pause: Duration,
}

impl Default for BreakerRules {
    fn default() -> Self {
        let window = Duration::from_secs(10);
        let pause = Duration::from_secs(5);
        Self { threshold: 0.5, calls: 20, window, dials: 3, pause }
    }
}

/// Who decides whether a breaker is open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BreakerMode {
    /// The server's calls and dials do.
    #[default]
    Auto,
    /// It is forced open.
    Open,
    /// It is forced closed.
    Closed,
}

/// Whether a client uses a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BreakerState {
    /// It does.
    Closed,
    /// It does not, and its sessions leave.
    Open,
    /// It does for one trial.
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
    /// All.
    All,
    /// The first, as the trial.
    One,
    /// None until the trial has ended.
    Later,
    /// None.
    Denied,
}

/// The calls on one server that have ended together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcomes {
    /// How many there were.
    pub calls: u32,
    /// How many of them speak against the server.
    pub failures: u32,
    /// When the last of them was sent.
    pub sent_at: Instant,
    /// The round trip of one that did not fail early, which would flatter the server.
    pub round_trip: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Closed,
    Open,
    /// The trial's session may stay idle or its call may hang, so both are granted anew after a pause.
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
    /// Calls that were sent before the phase began say nothing about it.
    since: Instant,
    calls: Box<Window>,
    failed_dials: u32,
    /// Whether dials opened it, and so can close it.
    by_dials: bool,
    /// The streams in a row that the server has hung up on. It stays at 1 while no other server does better.
    hang_ups: u32,
    /// When the first stream since the last of those opened.
    lasting_since: Option<Instant>,
    has_served: bool,
    /// Whether the server wrote anything on the last stream that was judged.
    pub(crate) has_spoken: bool,
}

impl Breaker {
    pub(crate) fn new(mode: BreakerMode, since: Instant) -> Self {
        let phase = if mode == BreakerMode::Open { Phase::Open } else { Phase::Closed };
        let (calls, failed_dials, by_dials, hang_ups, lasting_since, has_served, has_spoken) =
            Default::default();
        Self {
            mode,
            phase,
            since,
            calls,
            failed_dials,
            by_dials,
            hang_ups,
            lasting_since,
            has_served,
            has_spoken,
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

    /// Lets time pass.
    pub(crate) fn tick(&mut self, rules: &BreakerRules, now: Instant) {
        match self.phase {
            Phase::Open if now >= self.since + rules.pause => self.end_pause(now),
            Phase::HalfOpen { granted, .. } if now >= granted + rules.pause => {
                self.phase = Phase::trial(now);
            }
            _ => {}
        }
    }

    /// Ends the pause.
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
            self.by_dials = false;
            self.enter(Phase::Open, now);
        }
    }

    pub(crate) fn dial_failed(&mut self, rules: &BreakerRules, now: Instant) {
        self.failed_dials = self.failed_dials.saturating_add(1);
        match self.phase {
            Phase::Closed if self.failed_dials >= rules.dials => self.by_dials = true,
            Phase::HalfOpen { .. } => {}
            _ => return,
        }
        self.enter(Phase::Open, now);
    }

    /// A server that fails its calls may well shake hands, so that is a trial only of its dials. A
    /// session that has `landed` there as a last resort is one even during the pause.
    pub(crate) fn dial_answered(&mut self, landed: bool, now: Instant) {
        self.failed_dials = 0;
        if landed && self.hang_ups > 0 {
            self.lasting_since.get_or_insert(now);
        }
        if (landed || matches!(self.phase, Phase::HalfOpen { .. })) && mem::take(&mut self.by_dials)
        {
            self.enter(Phase::Closed, now);
        }
    }

    /// The server has hung up on a stream. Where no other does better, that is how the protocol goes or the client's fault.
    pub(crate) fn hung_up(&mut self, stands_out: bool, rules: &BreakerRules, now: Instant) {
        if stands_out || self.state() != BreakerState::Open {
            self.hang_ups = if stands_out { self.hang_ups.saturating_add(1) } else { 1 };
        }
        self.lasting_since = None;
        match self.phase {
            Phase::HalfOpen { .. } if !stands_out => self.enter(Phase::Closed, now),
            Phase::Closed if !self.keeps_hanging_up(rules) || !stands_out => {}
            Phase::Open => {}
            Phase::Closed | Phase::HalfOpen { .. } => self.enter(Phase::Open, now),
        }
    }

    /// Whether the server has hung up on enough streams in a row to open it.
    fn keeps_hanging_up(&self, rules: &BreakerRules) -> bool {
        self.hang_ups >= rules.dials
    }

    /// Closes it if hang-ups have opened it.
    pub(crate) fn forgive_hang_ups(&mut self, rules: &BreakerRules, now: Instant) {
        if self.keeps_hanging_up(rules) && !self.by_dials && self.state() != BreakerState::Closed {
            self.enter(Phase::Closed, now);
        }
    }

    /// Whether a stream has lasted since the last hang-up, which is as good as one that is known to be served.
    pub(crate) fn has_lasting_stream(&self, now: Instant) -> bool {
        self.lasting_since.is_some_and(|opened| now >= opened + SERVED_AFTER)
    }

    pub(crate) fn served(&mut self, now: Instant) {
        if self.hang_ups > 0 && self.state() == BreakerState::HalfOpen {
            self.enter(Phase::Closed, now);
        }
        // A stream from before it opened must not spare it its trial.
        if self.state() == BreakerState::Closed {
            self.hang_ups = 0;
            self.has_served = true;
        }
        self.lasting_since = None;
    }

    /// Whether the server is known to keep or to answer its streams, given that it has `connections`.
    pub(crate) fn receives_well(&self, connections: u32) -> bool {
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
