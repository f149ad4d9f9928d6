//! Fair shares: by weight, and within caps.

use crate::count::Count;
use crate::rebalance::work::Work;

/// A server that takes sessions.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// Distinguishes the server from its peers, and from an earlier process at its address.
    pub id: u64,
    /// The server's connections and weight.
    pub count: Count,
    /// The most connections that the server takes.
    pub cap: u32,
    /// The server's work, if it is balanced by that and has a figure that can be compared.
    pub work: Option<Work>,
}

impl Member {
    pub(crate) fn has_room(&self) -> bool {
        self.count.connections < self.cap
    }
}

/// A member of a sample, and the number of servers that it represents.
pub(crate) type Sampled = (Member, f64);

/// The level, by water-filling: the load of each member if all their sessions, and `more` besides, were shared by
/// weight. A server stops at its cap, and the others rise further. The level is infinite if that fills them all.
pub(crate) fn level(members: impl Iterator<Item = Sampled>, more: f64) -> f64 {
    let mut open = Vec::from_iter(members);
    let mut sessions = more + total(&open, |member| member.count.connections.into());
    while !open.is_empty() {
        let level = sessions / total(&open, |member| member.count.capacity());
        let overflows =
            |(member, _): &mut Sampled| level * member.count.capacity() > member.cap.into();
        let full = Vec::from_iter(open.extract_if(.., overflows));
        if full.is_empty() {
            return level;
        }
        sessions -= total(&full, |member| member.cap.into());
    }
    f64::INFINITY
}

/// The sessions that each of `members` would have at their level.
pub fn fair_shares(members: &[Member]) -> impl Iterator<Item = f64> {
    let level = level(members.iter().map(|member| (*member, 1.0)), 0.0);
    members.iter().map(move |member| (level * member.count.capacity()).min(member.cap.into()))
}

/// The standard error of a level that rests on those of `members` which were drawn at random.
pub(crate) fn sampling_error(members: impl Iterator<Item = Sampled>) -> f64 {
    let drawn = members.filter(|(member, represents)| *represents > 1.0 && member.has_room());
    let (loads, represented): (Vec<f64>, Vec<f64>) =
        drawn.map(|(member, represents)| (member.count.load(), represents)).unzip();
    let [represents, _, ..] = represented[..] else { return 0.0 };
    let size = loads.len() as f64;
    let mean = loads.iter().sum::<f64>() / size;
    let variance = loads.iter().map(|load| (load - mean).powi(2)).sum::<f64>() / (size - 1.0);
    (variance / size * (1.0 - represents.recip())).sqrt()
}

fn total(members: &[Sampled], of: impl Fn(&Member) -> f64) -> f64 {
    members.iter().map(|(member, represents)| of(member) * represents).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::count;

    #[test]
    fn what_a_cap_turns_away_is_shared_by_weight() {
        let level_of = |caps: [u32; 3]| {
            let counts = [count(800, 1), count(0, 2), count(0, 5)];
            level(
                counts
                    .into_iter()
                    .zip(caps)
                    .map(|(count, cap)| (Member { id: 0, count, cap, work: None }, 1.0)),
                0.0,
            )
        };
        assert_eq!(level_of([800, 800, 800]), 100.0);
        assert_eq!(level_of([800, 800, 200]), 200.0);
        assert_eq!(level_of([800, 250, 200]), 350.0);
        assert_eq!(level_of([300, 250, 200]), f64::INFINITY);
    }
}
