//! What a roster knows that the directory cannot tell its successor.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::{REMEMBER_FOR, REMEMBER_PLAIN_FOR, Roster};
use crate::servers::candidate::{Candidate, Membership};
use crate::servers::table::Entry;

/// What one client has learned of one server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recollection<K> {
    /// The server's address.
    pub server: K,
    /// Whether the server is dialled with no handshake.
    pub plain: bool,
    /// For how much longer the server is a last resort, if it has left the list without draining.
    pub remembered_for: Option<Duration>,
    /// Whether its breaker is open because it hangs up at once. Finding that out again would cost clients their
    /// connections.
    pub hangs_up: bool,
    /// Whether its breaker is open because dials fail.
    pub dials_fail: bool,
}

impl<K: Ord + Clone + Display> Roster<K> {
    /// What a successor should [recall](Self::recall).
    pub fn recollections(&self, now: Instant) -> Vec<Recollection<K>> {
        let recollect = |(key, server): Entry<'_, K>| {
            // Open streams keep a server remembered, but only once the successor has adopted them.
            let least =
                if server.estimate.held() > 0 { REMEMBER_PLAIN_FOR } else { Duration::ZERO };
            let remembered_for = match server.membership {
                Membership::Remembered { until } => Some((until - now).max(least)),
                _ => None,
            };
            let hangs_up = server.breaker.is_open_for_hang_ups(&self.rules.breaker);
            let dials_fail = server.breaker.is_open_for_dials();
            (remembered_for.is_some() || hangs_up || dials_fail).then(|| Recollection {
                server: key.clone(),
                plain: server.estimate.is_plain(),
                remembered_for,
                hangs_up,
                dials_fail,
            })
        };
        self.entries().filter_map(recollect).collect()
    }

    /// Takes on what a predecessor has learned of a server. Call it after the first [list](Self::list).
    pub fn recall(&mut self, recollection: Recollection<K>, now: Instant) {
        let Recollection { server, plain, remembered_for, hangs_up, dials_fail } = recollection;
        if let Some(time) = remembered_for {
            let membership = Membership::Remembered { until: now + time.min(REMEMBER_FOR) };
            let unlisted = |key: &K| Candidate::unlisted(key.to_string(), membership, plain, now);
            self.servers.upsert(server.clone(), unlisted, |_| {});
        }
        if dials_fail {
            self.update_breaker(&server, now, |breaker, _| breaker.open_for_dials(now));
        }
        if hangs_up {
            self.update_breaker(&server, now, |breaker, rules| {
                breaker.open_for_hang_ups(rules, now)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{count, roster};

    #[test]
    fn a_successor_avoids_a_server_whose_dials_fail() {
        let now = Instant::now();
        let [mut old, mut new] = [(); 2].map(|()| roster(&[count(0, 1); 2], now));
        for _ in 0..old.rules.breaker.dials {
            old.failed(&0, now);
        }
        old.recollections(now).into_iter().for_each(|it| new.recall(it, now));
        assert_eq!([new.has_tripped(&0), new.has_tripped(&1)], [true, false]);
    }
}
