//! When to give a sign of life, and when to give up on the peer. The time is passed in.

use std::time::Duration;

use tokio::time::Instant;

/// A peer is dead once it has missed this many intervals.
const MISSES: u32 = 3;
/// A socket reports room in large steps, so even a short heartbeat allows a reader this long.
const MIN_STALL: Duration = Duration::from_secs(2);
/// The moments in each interval at which alarms ring.
const TICKS: u32 = 64;

/// Which end of a session a link is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Pings after one quiet interval, and lets a busy server push back for any time.
    Client,
    /// Answers pings, speaks unasked only when none gets through, and drops a peer that never reads.
    Server,
}

/// What happened on a link since it was last looked at.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub(crate) heard: bool,
    pub(crate) wrote: bool,
    pub(crate) backlog: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Wait,
    Beat,
    Silent(Duration),
    Stalled(Duration),
}

#[derive(Debug)]
pub(crate) struct Heartbeat {
    pub(crate) role: Role,
    pub(crate) interval: Duration,
    /// Alarms ring a whole number of ticks after this.
    epoch: Instant,
    heard: Instant,
    spoke: Instant,
    blocked: Option<Instant>,
    excused: bool,
}

impl Heartbeat {
    pub(crate) fn new(role: Role, interval: Duration, now: Instant) -> Self {
        Self { role, interval, epoch: now, heard: now, spoke: now, blocked: None, excused: false }
    }

    pub(crate) fn in_step(self, epoch: Instant) -> Self {
        Self { epoch, ..self }
    }

    pub(crate) fn note(&mut self, traffic: Traffic, now: Instant) {
        if traffic.heard {
            self.heard = now;
            self.excused = false;
        }
        if traffic.wrote {
            self.spoke = now;
            self.blocked = None;
        }
        if traffic.backlog && self.role == Role::Server {
            self.blocked.get_or_insert(now);
        }
    }

    /// When [`Self::check`] next has something to say, if nothing is noted before.
    pub(crate) fn deadline(&self) -> Instant {
        let deadline = self.beat_at().min(self.silent_at());
        self.stalled_at().map_or(deadline, |stalled| stalled.min(deadline))
    }

    /// The first tick from the deadline on.
    pub(crate) fn alarm(&self) -> Instant {
        let deadline = self.deadline();
        let tick = (self.interval / TICKS).as_nanos().max(1);
        let since = deadline.duration_since(self.epoch).as_nanos();
        deadline + Duration::from_nanos((since.next_multiple_of(tick) - since) as u64)
    }

    pub(crate) fn check(&mut self, now: Instant) -> Verdict {
        // Far past the deadline it is this process that slept, and the peer's words may lie unread
        // in the socket. The peer gets one more interval, once.
        if now > self.deadline() + self.interval && now >= self.silent_at() && !self.excused {
            self.heard = now - self.interval * (MISSES - 1);
            self.excused = true;
        }
        if now >= self.silent_at() {
            Verdict::Silent(now - self.heard)
        } else if self.stalled_at().is_some_and(|stalled| now >= stalled) {
            Verdict::Stalled(self.stall_limit())
        } else if now >= self.beat_at() {
            self.spoke = now;
            Verdict::Beat
        } else {
            Verdict::Wait
        }
    }

    fn beat_at(&self) -> Instant {
        match self.role {
            Role::Client => self.spoke + self.interval,
            Role::Server => self.spoke + self.interval * 3 / 2,
        }
    }

    fn silent_at(&self) -> Instant {
        self.heard + self.interval * MISSES
    }

    fn stall_limit(&self) -> Duration {
        MIN_STALL.max(self.interval * MISSES)
    }

    fn stalled_at(&self) -> Option<Instant> {
        self.blocked.map(|since| since + self.stall_limit())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Follows the deadlines, with `traffic` before each, and lists the verdicts by millisecond.
    fn run(role: Role, traffic: Traffic, steps: usize) -> Vec<(u128, Verdict)> {
        let start = Instant::now();
        let mut heartbeat = Heartbeat::new(role, SECOND, start);
        heartbeat.note(traffic, start);
        let step = |_| {
            let now = heartbeat.deadline();
            heartbeat.note(traffic, now);
            ((now - start).as_millis(), heartbeat.check(now))
        };
        (0..steps).map(step).collect()
    }

    #[test]
    fn a_client_pings_twice_and_gives_up_at_the_third_interval() {
        let expected =
            [(1000, Verdict::Beat), (2000, Verdict::Beat), (3000, Verdict::Silent(3 * SECOND))];
        assert_eq!(run(Role::Client, Traffic::default(), 3), expected);
    }

    #[test]
    fn only_a_server_gives_up_on_a_peer_that_talks_but_never_reads() {
        let traffic = Traffic { heard: true, wrote: false, backlog: true };
        let expected = [(1500, Verdict::Beat), (3000, Verdict::Stalled(3 * SECOND))];
        assert_eq!(run(Role::Server, traffic, 2), expected);
        assert!(run(Role::Client, traffic, 20).iter().all(|(_, v)| *v == Verdict::Beat));
    }

    #[test]
    fn links_that_are_nearly_in_step_ring_together_and_never_early() {
        let epoch = Instant::now();
        let alarm = |opened| {
            let heartbeat =
                Heartbeat::new(Role::Client, 64 * SECOND, epoch + Duration::from_millis(opened));
            (heartbeat.in_step(epoch).alarm() - epoch).as_millis()
        };
        assert_eq!([0, 1, 999, 1000, 1001].map(alarm), [64_000, 65_000, 65_000, 65_000, 66_000]);
    }

    #[test]
    fn a_process_that_slept_does_not_blame_its_peer_at_once() {
        let start = Instant::now();
        let mut heartbeat = Heartbeat::new(Role::Client, SECOND, start);
        assert_eq!(heartbeat.check(start + 60 * SECOND), Verdict::Beat);
        assert!(matches!(heartbeat.check(start + 120 * SECOND), Verdict::Silent(_)));
    }
}
