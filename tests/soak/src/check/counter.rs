//! Fenced writes lose no update. A restore takes the counter back, so each generation of the data is judged by itself.

use std::collections::HashSet;

use super::{Promise, Timeline, Violation};
use crate::history::{Counter, Entry, Event, Landed, Seconds};

/// One try at adding to the counter.
struct Increment {
    at: Seconds,
    read: Counter,
    next: Counter,
    landed: Landed,
    /// The generations of ZooKeeper's data in which the attempt began and ended.
    began: usize,
    ended: usize,
}

pub(super) fn check(history: &[Entry], faults: &Timeline) -> Vec<Violation> {
    let increments = Vec::from_iter(history.iter().filter_map(|entry| {
        let Event::Wrote { token, began, read, landed } = entry.event else { return None };
        let at = entry.at;
        let next = Counter { value: read.value + 1, token };
        let began = faults.generation(began);
        let ended = faults.generation(at);
        Some(Increment { at, read, next, landed, began, ended })
    }));
    // An attempt that spans a restore may have read the data of either generation, so it is left out here.
    let within_one = increments.iter().filter(|it| it.began == it.ended);
    let seen = HashSet::<_>::from_iter(within_one.clone().map(|it| (it.began, it.read)));
    let tried = HashSet::<_>::from_iter(within_one.map(|it| (it.began, it.next)));
    let mut taken = HashSet::new();
    let violation = |&Increment { at, read, next, landed, began, ended }: &Increment| {
        let Counter { value, token } = next;
        let was_seen = seen.contains(&(began, next));
        let flaw = match landed {
            _ if seen.contains(&(ended, next)) && !tried.contains(&(ended, next)) => {
                "after a restore, under a lock from before it"
            }
            Landed::No if was_seen => "and was told that it had not",
            _ if landed != Landed::Yes && !was_seen => return None,
            _ if token < read.token => "over a successor's",
            _ if !taken.insert((began, value)) => "as another did, so that an update is lost",
            _ => return None,
        };
        Some(Promise::OneHolder.broken(at, format!("token {token} wrote {value} {flaw}")))
    };
    increments.iter().filter_map(violation).collect()
}
