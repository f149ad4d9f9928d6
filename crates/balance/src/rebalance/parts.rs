//! Sharing out an observer's request among listeners that know nothing of each other.
//!
//! The observer says that `count` of its `total` connections should leave. Each listener takes the same fraction of
//! the connections that it holds there, so the parts add up to the whole with no coordination and no herd.

use std::time::Duration;

use fastrand::Rng;

/// A fraction of a connection is rounded up with only this much of its fair chance. Too few moves are made up for in
/// the next round, whereas each one too many costs a client a needless reconnect.
const ROUNDING_CHANCE: f64 = 0.5;

/// What one listener holds of a server's connections.
#[derive(Clone, Copy, Debug)]
pub struct Holding {
    /// The listener's connections to the server that have not been asked to leave.
    pub own: u32,
    /// The connections of all clients to the server that have not been asked to leave.
    pub total: u32,
}

impl Holding {
    /// How many connections this listener is to move, if `count` are to leave in all.
    pub fn part_of(self, count: u32, rng: &mut Rng) -> u32 {
        let part = f64::from(count) * f64::from(self.own) / self.total();
        part as u32 + u32::from(rng.f64() < part.fract() * ROUNDING_CHANCE)
    }

    /// The time between two moves of this listener, if there is to be `interval` between two moves in all.
    pub fn interval(self, interval: Duration) -> Duration {
        let seconds = interval.as_secs_f64() * self.total() / f64::from(self.own.max(1));
        Duration::from_secs_f64(seconds.min(u32::MAX.into()))
    }

    /// The server's count can be older than the listener's own, and so lower.
    fn total(self) -> f64 {
        self.total.max(self.own).max(1).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_that_holds_all_moves_exactly_what_is_asked() {
        let mut rng = Rng::with_seed(1);
        for count in 0..=20 {
            assert_eq!(Holding { own: 20, total: 20 }.part_of(count, &mut rng), count);
            assert_eq!(Holding { own: 20, total: 0 }.part_of(count, &mut rng), count);
        }
    }

    #[test]
    fn many_listeners_make_progress_and_seldom_move_too_many() {
        let mut rng = Rng::with_seed(1);
        let mut round =
            || (0..50).map(|_| Holding { own: 2, total: 100 }.part_of(25, &mut rng)).sum();
        let moved: Vec<u32> = (0..1000).map(|_| round()).collect();
        assert!(moved.iter().all(|moved| (1..=25).contains(moved)), "{moved:?}");
    }

    #[test]
    fn the_paces_of_the_listeners_add_up() {
        let interval = |own| Holding { own, total: 20 }.interval(Duration::from_millis(30));
        assert_eq!([interval(15), interval(5)], [40, 120].map(Duration::from_millis));
    }
}
