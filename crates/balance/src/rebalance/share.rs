//! Fair shares: by weight, and within caps.

use crate::count::Count;

/// A server that takes sessions.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// Tells it from its peers, and from an earlier process at its address.
    pub id: u64,
    /// Its count.
    pub count: Count,
    /// The most connections that it takes.
    pub cap: u32,
}

impl Member {
    pub(crate) fn has_room(&self) -> bool {
        self.count.connections < self.cap
    }
}

/// The load that each would have if their sessions were poured over them like water: a server stops
/// at its cap, and the others rise further. Infinite if that fills them all.
pub(crate) fn level(members: impl Iterator<Item = Member>) -> f64 {
    let mut open = Vec::from_iter(members);
    let mut sessions: f64 = open.iter().map(|member| f64::from(member.count.connections)).sum();
    while !open.is_empty() {
        let level = sessions / open.iter().map(|member| member.count.capacity()).sum::<f64>();
        let overflows = |member: &mut Member| level * member.count.capacity() > member.cap.into();
        match open.extract_if(.., overflows).map(|full| f64::from(full.cap)).reduce(|a, b| a + b) {
            Some(settled) => sessions -= settled,
            None => return level,
        }
    }
    f64::INFINITY
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::count;

    #[test]
    fn what_a_cap_turns_away_is_shared_by_weight() {
        let level_of = |caps: [u32; 3]| {
            let counts = [count(800, 1), count(0, 2), count(0, 5)];
            level(counts.into_iter().zip(caps).map(|(count, cap)| Member { id: 0, count, cap }))
        };
        assert_eq!(level_of([800, 800, 800]), 100.0);
        assert_eq!(level_of([800, 800, 200]), 200.0);
        assert_eq!(level_of([800, 250, 200]), 350.0);
        assert_eq!(level_of([300, 250, 200]), f64::INFINITY);
    }
}
