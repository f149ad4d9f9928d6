//! Fault injection. Each process sends the signal to itself, which makes the moment exact.
//!
//! `faults.log` has a line for each fault so far, from which a new process knows which fault is next.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use tokio::sync::Barrier;
use tokio::time::timeout;

use crate::bank::{Bank, Phase};
use crate::database::Database;
use crate::journal::Decision;

pub const LOG: &str = "faults.log";
pub const PAUSED: &str = "paused";

/// How many calls a bank serves, and how many transfers a coordinator begins, before its fault.
const QUIET_START: u32 = 120;

/// The lines of one role in the log.
struct Log {
    path: PathBuf,
    role: &'static str,
}

impl Log {
    /// Opens the log, and returns it with the number of faults that the role has had.
    fn open(folder: &Path, role: &'static str) -> io::Result<(Self, usize)> {
        let path = folder.join(LOG);
        let count =
            fs::read_to_string(&path)?.lines().filter(|line| line.starts_with(role)).count();
        Ok((Self { path, role }, count))
    }

    fn inject(&self, signal: Signal, what: &str) {
        let line = format!("{} is {what}\n", self.role);
        print!("{line}");
        let logged = File::options()
            .append(true)
            .open(&self.path)
            .and_then(|mut log| log.write_all(line.as_bytes()));
        if let Err(error) = logged.and_then(|()| Ok(kill_process(getpid(), signal)?)) {
            eprintln!("{} cannot signal itself: {error}", self.role);
        }
    }
}

/// Whether a fault comes before or after a bank's commit. Both moments come before its reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    Before,
    After,
}

/// A bank's processes are killed one after another, on each side of each phase's commit.
pub struct BankFaults {
    log: Log,
    fatal: Option<(Phase, Moment)>,
    calls: AtomicU32,
}

impl BankFaults {
    pub fn next(bank: Bank, folder: &Path) -> io::Result<Self> {
        let (log, count) = Log::open(folder, bank.name())?;
        let phases = [Phase::Try, Phase::Confirm, Phase::Cancel].into_iter();
        let fatal =
            phases.flat_map(|phase| [(phase, Moment::Before), (phase, Moment::After)]).nth(count);
        Ok(Self { log, fatal, calls: 0.into() })
    }

    pub fn reach(&self, phase: Phase, moment: Moment) {
        let calls = self.calls.fetch_add((moment == Moment::After).into(), Ordering::Relaxed);
        if calls >= QUIET_START && self.fatal == Some((phase, moment)) {
            self.log.inject(
                Signal::KILL,
                &format!("killed {moment:?} it commits a {phase:?}").to_lowercase(),
            );
        }
    }
}

/// What a coordinator has just done with a transfer.
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Begun,
    Tried(Bank),
    Decided(Decision),
    Told(Bank, Decision),
}

/// How many values a [`Step`] has.
const STEPS: usize = 1 + 2 + 2 + 4;
/// A coordinator that has run out of transfers goes on without its fault after this time.
const GATHER_WITHIN: Duration = Duration::from_secs(5);

/// The fault of one coordinator. Each change of leader takes a session timeout, so one fault covers all steps: the
/// coordinator holds one transfer at every step, and is then killed or paused.
pub struct CoordinatorFaults {
    log: Log,
    fault: Cell<Option<(Signal, &'static str)>>,
    begun: Cell<u32>,
    held: RefCell<Vec<Step>>,
    all_held: Barrier,
}

impl CoordinatorFaults {
    pub fn next(folder: &Path) -> io::Result<Self> {
        let (log, count) = Log::open(folder, "the coordinator")?;
        let fault = [(Signal::KILL, "killed"), (Signal::STOP, PAUSED), (Signal::KILL, "killed")]
            .get(count)
            .copied();
        Ok(Self {
            log,
            fault: fault.into(),
            begun: 0.into(),
            held: RefCell::default(),
            all_held: Barrier::new(STEPS),
        })
    }

    pub async fn reach(&self, step: Step, journal: &Database) {
        self.begun.update(|begun| begun + u32::from(step == Step::Begun));
        let Some((signal, what)) = self.fault.get() else { return };
        if self.begun.get() < QUIET_START || self.held.borrow().contains(&step) {
            return;
        }
        self.held.borrow_mut().push(step);
        match timeout(GATHER_WITHIN, self.all_held.wait()).await {
            Ok(arrival) if arrival.is_leader() => {
                // A process that was paused in a write would keep SQLite's file locked. A database server would end it.
                let _between_writes = journal.0.lock();
                self.log.inject(
                    signal,
                    &format!("{what} with a transfer at each of its {STEPS} steps"),
                );
            }
            Ok(_) => {}
            Err(_) => self.fault.set(None),
        }
    }
}
