//! The one thread that counts for all the observers of a process.
//!
//! A count walks every TCP socket of the machine, whichever ports it asks for. So one walk serves all the observers. It
//! is made every 25 ms while connections open and close on the host, within a [budget](super::cpu_budget) of processor
//! time, and otherwise once a second.

use std::io;
use std::sync::{Arc, Weak};
use std::thread;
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
static COUNTERS: Mutex<Option<Vec<Weak<Counter>>>> = Mutex::new(None);

/// Has `counter` given readings until it is dropped.
pub(super) fn enrol(counter: &Arc<Counter>) -> io::Result<()> {
    let mut counters = COUNTERS.lock();
    if counters.is_none() {
        thread::Builder::new().name("zklb-census".into()).spawn(run)?;
    }
    counters.get_or_insert_default().push(Arc::downgrade(counter));
    Ok(())
}

fn enrolled() -> Option<Vec<Arc<Counter>>> {
    let mut counters = COUNTERS.lock();
    counters.as_mut()?.retain(|counter| counter.strong_count() > 0);
    counters.take_if(|counters| counters.is_empty());
    Some(counters.as_ref()?.iter().filter_map(Weak::upgrade).collect())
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
        thread::sleep(budget.spend(cost, counted_at).max(PAUSE));
        while has_counted_all
            && churn_before.is_some()
            && churn() == churn_before
            && counted_at.elapsed() < LONGEST_PAUSE
        {
            thread::sleep(PAUSE);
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
pub(super) fn read(counters: &[&Counter], samples: bool) -> io::Result<Duration> {
    let (ports, probes): (Vec<_>, Vec<_>) =
        counters.iter().map(|it| (it.port(), it.probe_port())).unzip();
    let walk = Walk::of(&ports, samples)?;
    counters.iter().zip(probes).for_each(|(counter, probe)| counter.take_in(&walk, probe));
    Ok(walk.cost)
}
