//! A server's check of a **guess**: the pick of a client that has a saved list of servers, and no counts.
//!
//! Such a client splits its sessions evenly, which is right if the fleet is level and the list is whole. It cannot know
//! either, but each server does from its reviews. So a server takes guesses only while no peer is clearly lighter. A
//! peer that the client lacks is new, and therefore lighter too.

use std::time::{Duration, Instant};

use crate::rebalance::share::Member;

/// A server is level while its load is within this factor of the lightest peer's, or within [`SLACK`] connections.
const TOLERANCE: f64 = 1.05;
const SLACK: f64 = 2.0;
/// How long a finding stands. It must outlast a wave of guesses, which upsets the reviews that are made during it.
const STANDS_FOR: Duration = Duration::from_secs(2);

/// What a server knows of whether it is level with its peers.
#[derive(Debug, Default)]
pub struct GuessCheck {
    /// When the server was last found level, and the highest load at which it would have been.
    level: Option<(Instant, f64)>,
    is_forbidden: bool,
}

impl GuessCheck {
    /// Has every guess refused, or no longer.
    pub fn set_forbidden(&mut self, is_forbidden: bool) {
        self.is_forbidden = is_forbidden;
    }

    /// Takes in the server's `own` count, and a sample of its `peers`.
    pub fn review(&mut self, own: &Member, peers: &[(Member, f64)], now: Instant) {
        let with_room = peers.iter().filter(|(peer, _)| peer.has_room());
        let lightest = with_room.map(|(peer, _)| peer.count.load()).fold(f64::INFINITY, f64::min);
        let most = (lightest * TOLERANCE).max(lightest + SLACK / own.count.capacity());
        // Under balancing by work, equal counts show nothing.
        if own.count.load() <= most && own.work.is_none() {
            self.level = Some((now, most));
        }
    }

    /// The ceiling to apply to a guess that has come with the ceiling `asked`. An infinite one marks a part of an even
    /// split, and stays. Any other rests on no count, and is replaced.
    pub fn ceiling(&mut self, asked: f64, is_empty: bool, now: Instant) -> f64 {
        if is_empty {
            self.level = Some((now, 0.0));
        }
        match self.level.filter(|(at, _)| now < *at + STANDS_FOR && !self.is_forbidden) {
            Some(_) if asked == f64::INFINITY => asked,
            Some((_, most)) => most,
            None => f64::NEG_INFINITY,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::count;

    const REFUSED: f64 = f64::NEG_INFINITY;
    const ANY: f64 = f64::INFINITY;

    fn reviewed(own: u32, peers: [u32; 2], now: Instant) -> GuessCheck {
        let member = |load| Member { id: 0, count: count(load, 1), cap: u32::MAX, work: None };
        let mut check = GuessCheck::default();
        check.review(&member(own), &peers.map(|load| (member(load), 1.0)), now);
        check
    }

    #[test]
    fn only_a_server_that_has_lately_had_no_lighter_peer_takes_a_guess() {
        let now = Instant::now();
        assert_eq!(reviewed(12, [10, 500], now).ceiling(ANY, false, now), ANY);
        assert_eq!(reviewed(12, [10, 500], now).ceiling(0.0, false, now), 12.0);
        assert_eq!(reviewed(12, [10, 500], now).ceiling(ANY, false, now + STANDS_FOR), REFUSED);
        assert_eq!(reviewed(100, [100, 0], now).ceiling(ANY, false, now), REFUSED);

        let mut unreviewed = GuessCheck::default();
        assert_eq!(unreviewed.ceiling(ANY, false, now), REFUSED);
        assert_eq!([true, false].map(|is_empty| unreviewed.ceiling(ANY, is_empty, now)), [ANY; 2]);
        unreviewed.set_forbidden(true);
        assert_eq!(unreviewed.ceiling(ANY, true, now), REFUSED);
    }
}
