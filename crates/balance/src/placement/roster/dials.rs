//! What a roster learns from dials, and from the sessions that they open.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::Roster;
use crate::count::Count;
use crate::servers::candidate::{Candidate, Membership};

impl<K: Ord + Clone> Roster<K> {
    /// Records that a dial of `server` has begun. It must end with [`Self::landed`] or [`Self::gave_up`].
    pub fn dialing(&mut self, server: &K) {
        self.update(server, |server| server.estimate.dialing += 1);
    }

    /// Records that a dial has yet to write its hello or, with `false`, that this is no longer so.
    pub fn connecting(&mut self, server: &K, is_connecting: bool) {
        let change = if is_connecting { 1 } else { -1 };
        self.update(server, |Candidate { estimate, .. }| {
            estimate.connecting = estimate.connecting.saturating_add_signed(change);
        });
    }

    /// Records that a dial has ended without a session.
    pub fn gave_up(&mut self, server: &K) {
        self.update(server, |server| server.estimate.dialing -= 1);
    }

    /// Records that a dial has opened a session, which counts until [`Self::closed`].
    pub fn landed(&mut self, server: &K, now: Instant) {
        self.gave_up(server);
        self.update(server, |server| server.estimate.hold(1, now));
        self.update_breaker(server, now, |breaker, _| breaker.dial_answered(true, now));
    }

    /// Records a stream that another process has handed over, which counts until [`Self::closed`]. If its server is
    /// no longer listed, `plain` says what kind it was.
    pub fn adopted(&mut self, server: K, plain: bool, now: Instant)
    where
        K: Display,
    {
        let unlisted =
            |key: &K| Candidate::unlisted(key.to_string(), Membership::Forgotten, plain, now);
        self.servers.upsert(server, unlisted, |server| server.estimate.adopt());
    }

    /// Makes sure that a server which another has named can be dialled, though it may not be listed.
    pub fn introduce(&mut self, server: K, now: Instant)
    where
        K: Display,
    {
        let unlisted =
            |key: &K| Candidate::unlisted(key.to_string(), Membership::Forgotten, false, now);
        self.servers.upsert(server, unlisted, |_| {});
    }

    /// Records that a session has ended.
    pub fn closed(&mut self, server: &K, now: Instant) {
        self.update(server, |server| {
            server.estimate.hold(-1, now);
            server.said_full = false;
        });
    }

    /// Records the count in a server's answer, which also shows that it is alive.
    pub fn heard(&mut self, server: &K, count: Count, now: Instant) {
        let weights = self.servers.update(server, |server| {
            let before = server.weight();
            server.estimate.hear(count, now);
            server.said_full = false;
            (before, server.weight())
        });
        if weights.is_some_and(|(before, after)| before != after) {
            self.changes.get_or_insert_default();
        }
        self.reached(server, now);
    }

    /// By how much the load of `server` here is higher than that of its count, which is all that a handshake checks.
    pub fn load_beyond_count(&self, server: &K) -> f64 {
        self.get(server).map_or(0.0, |it| it.load() - it.count().load())
    }

    /// Records that the server has answered a dial, so that it is no longer avoided.
    pub fn reached(&mut self, server: &K, now: Instant) {
        // The fault may have been this machine's. Unless the other avoided servers are probed now, the first to
        // answer would be the only eligible one, and get every waiting session.
        let was_avoided = self.servers.get(server).is_some_and(|server| server.avoided);
        if was_avoided {
            self.servers.update_all(|other| other.hasten_probe(now));
        }
        self.update(server, |server| server.trust(now));
        let is_recovering = self.recovery.is_under_way(now);
        self.update_breaker(server, now, |breaker, _| {
            // Clients are being held back for this server, and would be let go before its pause is over.
            if is_recovering && breaker.is_open_for_dials() {
                breaker.end_pause(now);
            }
            breaker.dial_answered(false, now);
        });
        if was_avoided {
            self.take_census(now);
        }
    }

    /// Records that the server has refused for being full. Call it after [`Self::heard`], which clears this.
    pub fn full(&mut self, server: &K) {
        self.update(server, |server| server.said_full = true);
    }

    /// Records that the server has answered a hello in the time `took`.
    pub fn shook_hands(&mut self, server: &K, took: Duration, now: Instant) {
        self.update(server, |server| server.handshakes.learn(took, now));
        self.answered_at = Some(now);
    }

    /// Whether `server` has answered a hello `since` that moment. With no server, whether any has.
    pub fn has_answered(&self, server: Option<&K>, since: Instant) -> bool {
        let at =
            server.map_or(self.answered_at, |server| self.get(server)?.handshakes.sampled_at());
        at.is_some_and(|at| at >= since)
    }

    /// Records that the server is late, silent or stopping. It is asked last until it answers again.
    pub fn avoid(&mut self, server: &K, now: Instant) {
        self.update(server, |server| server.avoid(now));
    }

    /// Records that the server takes no sessions at all. It is avoided, or forgotten if it was only remembered.
    pub fn refused(&mut self, server: &K, now: Instant) {
        self.update(server, |server| {
            server.avoid(now);
            if let Membership::LastResort | Membership::Remembered { .. } = server.membership {
                server.membership = Membership::Forgotten;
            }
        });
    }
}
