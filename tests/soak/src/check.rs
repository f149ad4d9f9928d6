//! The checks that judge a history. They read nothing else, and do no I/O.
//!
//! | Promise | Is broken if |
//! |---|---|
//! | Even | A snapshot has the servers of a service more than 2 apart, or a plain program with fewer than 2 connections. |
//! | ZooKeeper is off the path | A session is lost, stalls or cannot be opened, though neither its server nor its client had a fault. |
//! | Failover does not wait | A session waits for as long as ZooKeeper would take to notice the fault. |
//! | No silent loss | A request has no end or two, runs twice, fails with no cause, or runs though its client was told otherwise. |
//! | Graceful stop | A call that a plain program has begun is cut. |
//! | Intact streams | An HTTP/2 stream breaks, or either of its ends reads a wrong byte. |
//! | One holder | Two hold the lock or the lead at once, a token goes back, or a fenced write loses an update. |
//! | True counters | A snapshot has a record that differs from the kernel's count, or a server with no record or two. |
//! | No growth | A lasting process gains memory or descriptors, or znodes or watches pile up. |
//! | Progress | Anything panics or exits, the lock or the lead stays vacant, or a fault has met no traffic. |

mod counter;
mod holders;
mod programs;
mod requests;
mod sessions;
mod steady_state;
mod streams;
#[cfg(test)]
mod tests;
mod timeline;

use std::fmt;

pub(crate) use holders::claims;
pub(crate) use programs::calls;
pub(crate) use sessions::waits;
pub use steady_state::is_settled;
pub(crate) use timeline::Timeline;

use crate::history::{Entry, Event, Seconds};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Promise {
    Even,
    ZooKeeperOffThePath,
    FailoverDoesNotWait,
    NoSilentLoss,
    GracefulStop,
    IntactStreams,
    OneHolder,
    TrueCounters,
    NoGrowth,
    /// Nothing crashes or stalls for good. Without this, a cluster that did nothing would keep every other promise.
    Progress,
}

/// A place where a history breaks a promise.
#[derive(Clone, Debug)]
pub struct Violation {
    promise: Promise,
    at: Seconds,
    what: String,
}

impl Promise {
    fn broken(self, at: Seconds, what: impl ToString) -> Violation {
        Violation { promise: self, at, what: what.to_string() }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BROKEN at {:.3}, {:?}: {}", self.at, self.promise, self.what)
    }
}

/// Every violation, in order of time.
pub fn check(history: &[Entry]) -> Vec<Violation> {
    let mut violations = check_sessions(history);
    let faults = Timeline::of(history);
    violations.extend(holders::check(history, &faults));
    violations.extend(counter::check(history, &faults));
    violations.extend(programs::check(history));
    violations.extend(streams::check(history, &faults));
    violations.sort_by(|a, b| a.at.total_cmp(&b.at));
    violations
}

/// Every violation in a run that has only framed servers and clients, as the simulation does.
pub fn check_sessions(history: &[Entry]) -> Vec<Violation> {
    let faults = Timeline::of(history);
    let crashes = history.iter().filter_map(|entry| match &entry.event {
        Event::Crashed(why) => {
            let who = entry.by.map_or("the run".into(), |worker| worker.to_string());
            Some(Promise::Progress.broken(entry.at, format!("{who} crashed: {why}")))
        }
        _ => None,
    });
    let mut violations = Vec::from_iter(crashes);
    violations.extend(steady_state::check(history));
    violations.extend(sessions::check(history, &faults));
    violations.extend(requests::check(history, &faults));
    violations.sort_by(|a, b| a.at.total_cmp(&b.at));
    violations
}
