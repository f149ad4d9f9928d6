//! What a history must show. All of it is pure.

mod calm;
mod counter;
mod holders;
mod programs;
mod requests;
mod sessions;
#[cfg(test)]
mod tests;
mod timeline;

use std::fmt;

pub use calm::is_settled;
pub(crate) use holders::claims;
pub(crate) use programs::calls;
pub(crate) use sessions::waits;
pub(crate) use timeline::Timeline;

use crate::history::{Entry, Event, Seconds};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Promise {
    Even,
    ZooKeeperOffThePath,
    FailoverDoesNotWait,
    NoSilentLoss,
    GracefulStop,
    OneHolder,
    TrueCounters,
    NoGrowth,
    /// Nothing crashes or stalls for good, so the others were not kept by doing nothing.
    Progress,
}

/// A place where a history breaks a promise.
#[derive(Clone, Debug)]
pub struct Breach {
    promise: Promise,
    at: Seconds,
    what: String,
}

impl Promise {
    fn broken(self, at: Seconds, what: impl ToString) -> Breach {
        Breach { promise: self, at, what: what.to_string() }
    }
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BROKEN at {:.3}, {:?}: {}", self.at, self.promise, self.what)
    }
}

/// Every breach, in order of time.
pub fn check(history: &[Entry]) -> Vec<Breach> {
    let mut breaches = check_sessions(history);
    let faults = Timeline::of(history);
    breaches.extend(holders::check(history, &faults));
    breaches.extend(counter::check(history, &faults));
    breaches.extend(programs::check(history));
    breaches.sort_by(|a, b| a.at.total_cmp(&b.at));
    breaches
}

/// The same for a run that has no lock holder, no active/standby pair and no program.
pub fn check_sessions(history: &[Entry]) -> Vec<Breach> {
    let faults = Timeline::of(history);
    let crashes = history.iter().filter_map(|entry| match &entry.event {
        Event::Crashed(why) => {
            let who = entry.by.map_or("the run".into(), |actor| actor.to_string());
            Some(Promise::Progress.broken(entry.at, format!("{who} crashed: {why}")))
        }
        _ => None,
    });
    let mut breaches = Vec::from_iter(crashes);
    breaches.extend(calm::check(history));
    breaches.extend(sessions::check(history, &faults));
    breaches.extend(requests::check(history, &faults));
    breaches.sort_by(|a, b| a.at.total_cmp(&b.at));
    breaches
}
