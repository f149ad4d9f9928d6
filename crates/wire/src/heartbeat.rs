//! Failure detection by heartbeats: when to send one, and when to give up on the peer. There is no I/O, and the time is
//! passed in.

use std::time::Duration;

use tokio::time::Instant;

/// A peer is dead once it has missed this many intervals.
const MISSES: u32 = 3;
/// The least time that a peer gets to read some of our output, however short the heartbeat. A socket reports free room
/// only in large steps, so a slow reader can look stalled for a while.
const MIN_STALL: Duration = Duration::from_secs(2);
/// Timers are rounded up to this fraction of the interval, so that those of many links fire together.
const TICKS: u32 = 64;

/// Which end of a session a link is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A client pings after one quiet interval. It waits for any time while a busy server does not read.
    Client,
    /// A server answers pings, and sends a pong unasked when it has been quiet for longer than an interval. It drops a
    /// client that does not read.
    Server,
}

/// What has happened on a link since the heartbeat was last told.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Activity {
    /// The peer has shown that it is alive.
    pub(crate) heard: bool,
    /// The stream has taken some of our bytes.
    pub(crate) wrote: bool,
    /// Some of our bytes still wait to be written.
    pub(crate) backlog: bool,
}

/// What the link is to do now.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Wait,
    /// Send a ping or a pong.
    Beat,
    /// Give up, because nothing has come from the peer for this long.
    Silent(Duration),
    /// Give up, because the peer has read nothing for this long.
    Stalled(Duration),
}

#[derive(Debug)]
pub(crate) struct Heartbeat {
    pub(crate) role: Role,
    pub(crate) interval: Duration,
    /// Timers fire a whole number of ticks after this instant.
    epoch: Instant,
    heard_at: Instant,
    sent_at: Instant,
    /// Since when a server's output has waited without the peer reading any.
    blocked_since: Option<Instant>,
    /// Whether the peer has had its extra interval after a pause of this process.
    had_extra_interval: bool,
}

impl Heartbeat {
    pub(crate) fn new(role: Role, interval: Duration, now: Instant) -> Self {
        Self {
            role,
            interval,
            epoch: now,
            heard_at: now,
            sent_at: now,
            blocked_since: None,
            had_extra_interval: false,
        }
    }

    pub(crate) fn aligned_to(self, epoch: Instant) -> Self {
        Self { epoch, ..self }
    }

    pub(crate) fn record(&mut self, activity: Activity, now: Instant) {
        if activity.heard {
            self.heard_at = now;
            self.had_extra_interval = false;
        }
        if activity.wrote {
            self.sent_at = now;
            self.blocked_since = None;
        }
        if activity.backlog && self.role == Role::Server {
            self.blocked_since.get_or_insert(now);
        }
    }

    /// When [`Self::check`] next has something to do, if there is no activity before then.
    pub(crate) fn deadline(&self) -> Instant {
        let deadline = self.beat_at().min(self.silent_at());
        self.stalled_at().map_or(deadline, |stalled| stalled.min(deadline))
    }

    /// The deadline, rounded up to a tick.
    pub(crate) fn rounded_deadline(&self) -> Instant {
        let deadline = self.deadline();
        let tick = (self.interval / TICKS).as_nanos().max(1);
        let since = deadline.duration_since(self.epoch).as_nanos();
        deadline + Duration::from_nanos((since.next_multiple_of(tick) - since) as u64)
    }

    pub(crate) fn check(&mut self, now: Instant) -> Action {
        // A check that is far past its deadline means that this process was paused, and the peer's frames may be unread
        // in the socket. The peer then gets one more interval, once.
        if now > self.deadline() + self.interval
            && now >= self.silent_at()
            && !self.had_extra_interval
        {
            self.heard_at = now - self.interval * (MISSES - 1);
            self.had_extra_interval = true;
        }
        if now >= self.silent_at() {
            Action::Silent(now - self.heard_at)
        } else if self.stalled_at().is_some_and(|stalled| now >= stalled) {
            Action::Stalled(self.stall_limit())
        } else if now >= self.beat_at() {
            self.sent_at = now;
            Action::Beat
        } else {
            Action::Wait
        }
    }

    fn beat_at(&self) -> Instant {
        match self.role {
            Role::Client => self.sent_at + self.interval,
            Role::Server => self.sent_at + self.interval * 3 / 2,
        }
    }

    fn silent_at(&self) -> Instant {
        self.heard_at + self.interval * MISSES
    }

    fn stall_limit(&self) -> Duration {
        MIN_STALL.max(self.interval * MISSES)
    }

    fn stalled_at(&self) -> Option<Instant> {
        self.blocked_since.map(|since| since + self.stall_limit())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Steps from deadline to deadline, with `activity` before each. Returns each action with its time in milliseconds.
    fn run(role: Role, activity: Activity, steps: usize) -> Vec<(u128, Action)> {
        let start = Instant::now();
        let mut heartbeat = Heartbeat::new(role, SECOND, start);
        heartbeat.record(activity, start);
        let step = |_| {
            let now = heartbeat.deadline();
            heartbeat.record(activity, now);
            ((now - start).as_millis(), heartbeat.check(now))
        };
        (0..steps).map(step).collect()
    }

    #[test]
    fn a_client_pings_twice_and_gives_up_at_the_third_interval() {
        let expected =
            [(1000, Action::Beat), (2000, Action::Beat), (3000, Action::Silent(3 * SECOND))];
        assert_eq!(run(Role::Client, Activity::default(), 3), expected);
    }

    #[test]
    fn only_a_server_gives_up_on_a_peer_that_talks_but_never_reads() {
        let activity = Activity { heard: true, wrote: false, backlog: true };
        let expected = [(1500, Action::Beat), (3000, Action::Stalled(3 * SECOND))];
        assert_eq!(run(Role::Server, activity, 2), expected);
        assert!(run(Role::Client, activity, 20).iter().all(|(_, v)| *v == Action::Beat));
    }

    #[test]
    fn links_that_are_nearly_in_step_fire_together_and_never_early() {
        let epoch = Instant::now();
        let rounded_deadline = |opened| {
            let heartbeat =
                Heartbeat::new(Role::Client, 64 * SECOND, epoch + Duration::from_millis(opened));
            (heartbeat.aligned_to(epoch).rounded_deadline() - epoch).as_millis()
        };
        assert_eq!(
            [0, 1, 999, 1000, 1001].map(rounded_deadline),
            [64_000, 65_000, 65_000, 65_000, 66_000]
        );
    }

    #[test]
    fn a_process_that_slept_does_not_blame_its_peer_at_once() {
        let start = Instant::now();
        let mut heartbeat = Heartbeat::new(Role::Client, SECOND, start);
        assert_eq!(heartbeat.check(start + 60 * SECOND), Action::Beat);
        assert!(matches!(heartbeat.check(start + 120 * SECOND), Action::Silent(_)));
    }
}
