//! Which of a server's connections to ask to leave.

use std::cmp::Reverse;
use std::time::Duration;

use fastrand::Rng;

/// A connection that is older than this has not just been moved.
const SETTLED_AFTER: Duration = Duration::from_secs(60);
/// Connections are classed by their work. Each class does this many times as much as the one below.
const CLASS_RATIO: f64 = 4.0;
/// How many classes there are on either side of that of the mean connection.
const OUTER_CLASSES: usize = 2;
/// A trim ends once it is within this fraction of its amount, above or below.
const TRIM_SLACK: f64 = 0.25;
/// One connection may leave in place of many, if it does up to this many times the work that is to leave.
const LARGEST_OVERSHOOT: f64 = 1.5;
/// A connection that does less than this fraction of the mean one's work is not worth moving for work.
const NEGLIGIBLE: f64 = 0.05;

/// How a connection has been used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// How long the connection has been open.
    pub age: Duration,
    /// How long it is since a byte last passed.
    pub idle: Duration,
    /// Whether the connection awaits a reply or an acknowledgement that a move could lose.
    pub is_busy: bool,
    /// Its work of late, in any unit that all the connections share.
    pub work: f64,
}

/// Orders streams for being asked to leave, so that any number from the front is a cross-section of the heavy and the
/// light ones. Among those of about the same work, the longest idle come first, since a quiet client loses least.
/// Streams that are new compared with the rest come later, and busy ones last.
///
/// A new connection is the only sign that a client has just been moved. Its address does not tell, because many clients
/// may share one.
pub fn in_shedding_order<T>(mut streams: Vec<(T, Usage)>) -> impl Iterator<Item = T> {
    let oldest = streams.iter().map(|(_, usage)| usage.age).max().unwrap_or_default();
    let settled_after = SETTLED_AFTER.min(oldest / 2);
    let precedence = |usage: &Usage| (usage.is_busy, Reverse(usage.age.min(settled_after)));
    streams.sort_by_key(|(_, usage)| (precedence(usage), Reverse(usage.idle)));

    let mean = total_work(&streams) / streams.len() as f64;
    let mut sizes = [0; 2 * OUTER_CLASSES + 1];
    let ranked = Vec::from_iter(streams.into_iter().map(|(stream, usage)| {
        let class = ((usage.work / mean).log(CLASS_RATIO).round() + OUTER_CLASSES as f64) as usize;
        let class = class.min(2 * OUTER_CLASSES);
        sizes[class] += 1;
        (stream, precedence(&usage), class, f64::from(sizes[class]) - 0.5)
    }));
    let spread = |(stream, precedence, class, rank): (T, _, usize, f64)| {
        (stream, precedence, rank / f64::from(sizes[class]))
    };
    let mut spread: Vec<(T, _, f64)> = ranked.into_iter().map(spread).collect();
    spread.sort_by(|a, b| a.1.cmp(&b.1).then(a.2.total_cmp(&b.2)));
    spread.into_iter().map(|(stream, ..)| stream)
}

/// A request to shed some work with few moves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Trim {
    /// The fraction of the server's work that is to leave.
    pub part: f64,
    /// No connection leaves that does more than this fraction of the server's work.
    pub largest: f64,
    /// No connection leaves that is younger than this.
    pub least_age: Duration,
}

impl Trim {
    /// Chooses among `connections` that `can_move`, the heaviest first. They may be only some of those of a server whose
    /// work is `of_server`. The choices of all the holders then add up to the part, on average.
    pub fn choose<T>(
        self,
        mut connections: Vec<(T, Usage)>,
        of_server: f64,
        can_move: impl Fn(&T) -> bool,
        rng: &mut Rng,
    ) -> Vec<T> {
        let held = total_work(&connections);
        let of_server = of_server.max(held);
        let sizes = NEGLIGIBLE * held / connections.len() as f64..=self.largest * of_server;
        connections.retain(|(connection, usage)| {
            usage.age >= self.least_age
                && usage.work > 0.0
                && sizes.contains(&usage.work)
                && can_move(connection)
        });
        connections.sort_by(|a, b| b.1.work.total_cmp(&a.1.work));

        let slack = TRIM_SLACK * self.part * held;
        let mut left = self.part * held;
        let mut chosen = Vec::new();
        let mut too_large = None;
        for (connection, Usage { work, .. }) in connections {
            if left <= slack {
                return chosen;
            } else if work <= left + slack {
                left -= work;
                chosen.push(connection);
            } else if chosen.is_empty() && work <= LARGEST_OVERSHOOT * self.part * of_server {
                // One move that is somewhat too large is better than many, and more so the fewer others may make one.
                let chance = (1.0 + held / of_server) * left / work;
                return Vec::from_iter((rng.f64() < chance).then_some(connection));
            } else {
                too_large = Some((connection, work));
            }
        }
        let rounded_up = too_large.filter(|(_, work)| left > slack && rng.f64() < left / work);
        chosen.extend(rounded_up.map(|(connection, _)| connection));
        chosen
    }
}

fn total_work<T>(connections: &[(T, Usage)]) -> f64 {
    connections.iter().map(|(_, usage)| usage.work).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn doing(work: impl IntoIterator<Item = u32>) -> Vec<(u32, Usage)> {
        let usage = |work| Usage { age: SETTLED_AFTER, work: f64::from(work), ..Usage::default() };
        work.into_iter().map(|work| (work, usage(work))).collect()
    }

    #[test]
    fn quiet_streams_go_first_unless_they_have_only_just_come() {
        let streams = [
            ("waiting", 900, 90),
            ("busy", 900, 0),
            ("newest", 2, 2),
            ("quiet", 100, 80),
            ("new", 30, 9),
            ("calm", 500, 5),
        ];
        let streams = streams.map(|(name, age, idle)| {
            let [age, idle] = [age, idle].map(Duration::from_secs);
            (name, Usage { age, idle, is_busy: name == "waiting", work: 0.0 })
        });
        let order = Vec::from_iter(in_shedding_order(streams.into()));
        assert_eq!(order, ["quiet", "calm", "busy", "new", "newest", "waiting"]);
    }

    #[test]
    fn any_number_from_the_front_has_its_part_of_the_heavy_streams() {
        let order = Vec::from_iter(in_shedding_order(doing([&[1; 27][..], &[25; 6]].concat())));
        let heavy_among = |count| order[..count].iter().filter(|work| **work == 25).count();
        assert_eq!([11, 16, 22].map(heavy_among), [2, 3, 4]);
    }

    #[test]
    fn a_trim_takes_few_connections_and_none_that_is_too_large_or_cannot_move() {
        let choose = |part, largest, pinned| {
            let trim = Trim { part, largest, least_age: Duration::ZERO };
            let connections = doing([50, 20, 15, 8, 4, 2, 1, 0]);
            trim.choose(connections, 100.0, |work| *work != pinned, &mut Rng::with_seed(1))
        };
        assert_eq!(choose(0.2, 0.3, 0), [20]);
        assert_eq!(choose(0.14, 0.3, 0), [20]);
        assert_eq!(choose(0.2, 0.3, 20), [15]);
        assert_eq!(choose(0.5, 0.3, 0), [20, 15, 8]);
        assert_eq!(choose(1.0, 0.1, 0), [8, 4, 2, 1]);
    }

    #[test]
    fn holders_of_one_connection_each_shed_the_part_between_them() {
        let trim = Trim { part: 0.2, largest: 0.1, least_age: Duration::ZERO };
        let mut rng = Rng::with_seed(1);
        let shed = (0..1000).flat_map(|_| trim.choose(doing([3]), 3000.0, |_| true, &mut rng));
        assert!((160..240).contains(&shed.count()));
    }
}
