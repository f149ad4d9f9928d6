//! The one thread that counts for all the observers of a process.
//!
//! A count walks every TCP socket of the machine, whichever ports it asks for. So one walk serves all the observers. It
//! is made every 25 ms while connections open and close on the host, within a [budget](super::cpu_budget) of processor
//! time, and otherwise once a second.

use std::io;
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use zklb_log::warn;
use zklb_server::extension::TRAFFIC_PERIOD;

use super::counter::Counter;
use super::cpu_budget::CpuBudget;
use super::diagnostics::churn;
use super::walk::Walk;
use crate::error::Error;

const PAUSE: Duration = Duration::from_millis(25);
/// A count is taken this often even with no sign of a change.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// `None` while no thread runs. It ends with the last observer.
static CENSUS: Mutex<Option<Census>> = Mutex::new(None);

struct Census {
    counters: Vec<Weak<Counter>>,
    thread: Thread,
}

/// Has `counter` given readings until it is dropped. The first comes at once.
pub(super) fn enrol(counter: &Arc<Counter>) -> io::Result<()> {
    let mut census = CENSUS.lock();
    let census = match &mut *census {
        Some(census) => census,
        None => {
            let thread = thread::Builder::new().name("zklb-census".into()).spawn(run)?;
            census.insert(Census { counters: Vec::new(), thread: thread.thread().clone() })
        }
    };
    census.counters.push(Arc::downgrade(counter));
    census.thread.unpark();
    Ok(())
}

fn enrolled() -> Option<Vec<Arc<Counter>>> {
    let mut census = CENSUS.lock();
    census.as_mut()?.counters.retain(|counter| counter.strong_count() > 0);
    census.take_if(|census| census.counters.is_empty());
    Some(census.as_ref()?.counters.iter().filter_map(Weak::upgrade).collect())
}

/// Sleeps for `time`, unless a counter waits for its first reading. Returns whether none does.
fn rest(time: Duration) -> bool {
    let until = Instant::now() + time;
    loop {
        thread::park_timeout(until - Instant::now());
        if Instant::now() >= until {
            return true;
        }
        if enrolled().is_some_and(|counters| counters.iter().any(|it| !it.has_been_read())) {
            return false;
        }
    }
}

fn run() {
    let mut budget = CpuBudget::new(Instant::now());
    let mut sampled_at = None::<Instant>;
    let mut is_failing = false;
    while let Some(counters) = enrolled() {
        let churn_before = churn();
        let samples = sampled_at.is_none_or(|at| at.elapsed() >= TRAFFIC_PERIOD);
        let counted = count(&counters, samples);
        drop(counters);
        let counted_at = Instant::now();
        let (cost, has_counted_all) = match counted {
            Ok(counted) => counted,
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    warn!("{}; the count is stale", Error::Diagnostics(error));
                }
                thread::sleep(LONGEST_PAUSE);
                continue;
            }
        };
        is_failing = false;
        sampled_at = sampled_at.filter(|_| !samples).or(Some(counted_at));
        let mut pause = budget.spend(cost, counted_at).max(PAUSE);
        while rest(pause)
            && has_counted_all
            && churn_before.is_some()
            && churn() == churn_before
            && counted_at.elapsed() < LONGEST_PAUSE
        {
            pause = PAUSE;
        }
    }
}

/// Returns the processor time that it has taken, and whether every counter has had its reading.
///
/// A program is left out while its check's command runs, so that the count lacks that command's connections. But no
/// count gets older than [`LONGEST_PAUSE`] for that.
fn count(counters: &[Arc<Counter>], samples: bool) -> io::Result<(Duration, bool)> {
    let no_commands =
        Vec::from_iter(counters.iter().map(|it| it.prober.traces().command.try_lock()));
    let is_due = |(counter, no_command): &(&Arc<Counter>, &Result<_, _>)| {
        no_command.is_ok() || counter.age() >= LONGEST_PAUSE
    };
    let due = Vec::from_iter(counters.iter().zip(&no_commands).filter(is_due).map(|(it, _)| &**it));
    Ok((read(&due, samples)?, due.len() == counters.len()))
}

/// Gives each of `counters` a reading from one walk, and returns the processor time that this has taken.
fn read(counters: &[&Counter], samples: bool) -> io::Result<Duration> {
    let (ports, probes): (Vec<_>, Vec<_>) =
        counters.iter().map(|it| (it.port(), it.probe_port())).unzip();
    let walk = Walk::of(&ports, samples)?;
    counters.iter().zip(probes).for_each(|(counter, probe)| counter.take_in(&walk, probe));
    Ok(walk.cost)
}
