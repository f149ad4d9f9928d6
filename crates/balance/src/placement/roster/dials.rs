//! What a roster learns from dials, and from the sessions that come of them.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::Roster;
use crate::count::Count;
use crate::servers::candidate::{Candidate, Membership};

impl<K: Ord + Clone> Roster<K> {
    /// A handshake with `server` begins. It ends with [`Self::landed`] or [`Self::gave_up`].
    pub fn dialing(&mut self, server: &K) {
        self.update(server, |server| server.estimate.dialing += 1);
    }

    /// A handshake that has begun is known to have written no hello yet, or that is no longer so.
    pub fn connecting(&mut self, server: &K, is_connecting: bool) {
        let change = if is_connecting { 1 } else { -1 };
        self.update(server, |Candidate { estimate, .. }| {
            estimate.connecting = estimate.connecting.saturating_add_signed(change);
        });
    }

    /// A handshake ended without a session.
    pub fn gave_up(&mut self, server: &K) {
        self.update(server, |server| server.estimate.end_dial());
    }

    /// A handshake ended with a session, which lasts until [`Self::closed`].
    pub fn landed(&mut self, server: &K, now: Instant) {
        self.gave_up(server);
        self.update(server, |server| server.estimate.hold(1, now));
        self.update_breaker(server, now, |breaker, _| breaker.dial_answered(true, now));
    }

    /// Another process has passed on a session, which lasts until [`Self::closed`]. Its server may have left the list,
    /// and is then taken to be `plain` or not as it was.
    pub fn adopted(&mut self, server: K, plain: bool, now: Instant)
    where
        K: Display,
    {
        let unlisted = |key: &K| {
            let mut server = Candidate::new(key.to_string(), now);
            server.membership = Membership::Forgotten;
            server.estimate.set_plain(plain);
            server
        };
        self.servers.upsert(server, unlisted, |server| server.estimate.adopt());
    }

    /// A session ended.
    pub fn closed(&mut self, server: &K, now: Instant) {
        self.update(server, |server| {
            server.estimate.hold(-1, now);
            server.said_full = false;
        });
    }

    /// The server itself told its count, so it is also alive.
    pub fn heard(&mut self, server: &K, count: Count, now: Instant) {
        let weights = self.servers.update(server, |server| {
            let before = server.weight();
            server.estimate.hear(count, now);
            server.said_full = false;
            (before, server.weight())
        });
        if weights.is_some_and(|(before, after)| before != after) {
            self.news.get_or_insert_default();
        }
        self.reached(server, now);
    }

    /// The server has answered a dial.
    pub fn reached(&mut self, server: &K, now: Instant) {
        // The fault may have been on our side. Unless the rest are asked now, the first server to
        // answer would be the only eligible one, and get every waiting session.
        if self.servers.get(server).is_some_and(|server| server.avoided) {
            if !self.breakers_apply() {
                self.recovered_at = Some(now);
            }
            self.servers.update_all(|other| {
                if other.avoided {
                    other.probe_at = now;
                }
            });
        }
        self.update(server, |server| server.trust(now));
        self.update_breaker(server, now, |breaker, _| breaker.dial_answered(false, now));
    }

    /// What was just [heard](Self::heard) came with a refusal for being full.
    pub fn full(&mut self, server: &K) {
        self.update(server, |server| server.said_full = true);
    }

    /// The `count` that was just [heard](Self::heard) came with the refusal of a session.
    pub fn turned_away(&mut self, server: &K, count: Count) {
        self.update(server, |server| server.estimate.turned_away(count));
    }

    /// The server answered a hello after this long.
    pub fn shook_hands(&mut self, server: &K, took: Duration, now: Instant) {
        self.update(server, |server| server.handshakes.learn(took, now));
        self.answered_at = Some(now);
    }

    /// Whether a hello has been answered `since` then, by `server` or else by any.
    pub fn has_answered(&self, server: Option<&K>, since: Instant) -> bool {
        let at =
            server.map_or(self.answered_at, |server| self.get(server)?.handshakes.sampled_at());
        at.is_some_and(|at| at >= since)
    }

    /// The server is late, silent or stopping. It is asked last until it is heard again.
    pub fn avoid(&mut self, server: &K, now: Instant) {
        self.update(server, |server| server.avoid(now));
    }

    /// The server will have no session. It is avoided, or forgotten if it was only remembered.
    pub fn refused(&mut self, server: &K, now: Instant) {
        self.update(server, |server| {
            server.avoid(now);
            if let Membership::LastResort | Membership::Remembered { .. } = server.membership {
                server.membership = Membership::Forgotten;
            }
        });
    }
}
