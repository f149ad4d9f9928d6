//! The figures of a history.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use crate::check::{Timeline, calls, claims, waits};
use crate::history::{Entry, Event, Landed, Outcome, Seconds};
use crate::members::Role;
use crate::schedule::Kind;

/// What happened how often, and how long recovery took.
#[derive(Debug, Default)]
pub struct Summary {
    counts: BTreeMap<String, usize>,
    longest: BTreeMap<String, Seconds>,
    footprints: Vec<String>,
}

impl Summary {
    /// Sums `history` up.
    pub fn of(history: &[Entry]) -> Self {
        let mut summary = Self::default();
        for label in history.iter().flat_map(|entry| labels(&entry.event)) {
            *summary.counts.entry(label.to_string()).or_default() += 1;
        }
        summary.time_sessions(history);
        summary.time_holders(history);
        summary.time_calls(history);
        summary.compare_snapshots(history);
        summary
    }

    fn note(&mut self, what: &str, time: Seconds) {
        let longest = self.longest.entry(what.into()).or_default();
        *longest = time.max(*longest);
    }

    fn time_sessions(&mut self, history: &[Entry]) {
        let faults = Timeline::of(history);
        for wait in waits(history).filter(|wait| wait.client.0 == Role::Client) {
            let during = || faults.during(wait.from, wait.to);
            let mut stranding = during().filter(|fault| fault.strands_sessions());
            let cause = match (stranding.next().map(|fault| fault.kind), stranding.next()) {
                _ if faults.has(Kind::Freeze, wait.client, wait.from, wait.to) => continue,
                (None, _) => "no server at fault",
                (Some(Kind::Kill), None) => "a server killed",
                (Some(_), None) => "a server frozen or severed",
                (Some(_), Some(_)) => "two servers at fault",
            };
            self.note(
                &format!("wait for a session or its next reply, {cause}"),
                wait.to - wait.from,
            );
        }
    }

    fn time_holders(&mut self, history: &[Entry]) {
        for (what, claims) in claims(history).into_iter().filter(|(_, claims)| !claims.is_empty()) {
            let tokens = HashSet::<u64>::from_iter(claims.iter().map(|claim| claim.token));
            self.counts.insert(format!("tokens that had {what}"), tokens.len());
        }
    }

    fn time_calls(&mut self, history: &[Entry]) {
        for call in calls(history).filter(|call| *call.outcome == Outcome::Answered) {
            let mode = if call.program.is_forwarded() { "a forwarded" } else { "an observed" };
            self.note(&format!("call that {mode} program answered"), call.ended - call.began);
        }
    }

    fn compare_snapshots(&mut self, history: &[Entry]) {
        let snapshots = Vec::from_iter(history.iter().filter_map(|entry| match &entry.event {
            Event::Snapshot(snapshot) => Some(snapshot),
            _ => None,
        }));
        snapshots.iter().for_each(|it| self.note("time to settle after the last fault", it.after));
        let [first, .., last] = snapshots[..] else { return };
        let middle = snapshots[snapshots.len() / 2];
        let mut row =
            |what: String, values: [usize; 3]| self.footprints.push(format!("{values:?} {what}"));
        let three = [first, middle, last];
        row("znodes".into(), three.map(|snapshot| snapshot.ephemerals + snapshot.persistents));
        row("watches".into(), three.map(|snapshot| snapshot.watches));
        for ((a, b), c) in first.footprints.iter().zip(&middle.footprints).zip(&last.footprints) {
            row(format!("KiB of {}", a.worker), [a, b, c].map(|it| it.resident_kib));
            row(format!("descriptors of {}", a.worker), [a, b, c].map(|it| it.descriptors));
        }
    }
}

/// What an event counts as.
fn labels(event: &Event) -> &'static [&'static str] {
    match event {
        Event::Injected(fault) => match fault.kind {
            Kind::Kill => &["faults", "faults: SIGKILL"],
            Kind::Stop => &["faults", "faults: SIGTERM"],
            Kind::Freeze => &["faults", "faults: SIGSTOP"],
            Kind::Isolate(_) | Kind::Sever(_) => &["faults", "faults: partitions"],
            Kind::Reconfigure(_) => &["faults", "faults: restarts with other session limits"],
            Kind::Restore => &["faults", "faults: restores"],
            Kind::Upgrade => &["upgrades of an agent"],
            Kind::Reload => &["reloads of an agent"],
            Kind::Drain => &["drains of an HTTP/2 program"],
            Kind::BackUp => &[],
        },
        Event::Opened { .. } => &["sessions opened"],
        Event::Moved { .. } => &["sessions moved"],
        Event::StreamMoved { .. } => &["HTTP/2 streams moved"],
        Event::Lost { .. } => &["sessions that lost their server"],
        Event::Ended { outcome: Outcome::Answered, .. } => &["requests answered"],
        Event::Ended { outcome: Outcome::MayHaveRun(_), .. } => &["requests failed: may have run"],
        Event::Ended { outcome: Outcome::DidNotRun(_), .. } => &["requests failed: did not run"],
        Event::Wrote { landed: Landed::Yes, .. } => &["writes under the lock"],
        Event::Wrote { landed: Landed::No, .. } => &["writes under the lock: refused"],
        Event::Wrote { landed: Landed::Perhaps, .. } => &["writes under the lock: unconfirmed"],
        _ => &[],
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f)?;
        self.counts.iter().try_for_each(|(what, count)| writeln!(f, "{count:9} {what}"))?;
        writeln!(f, "\nThe longest")?;
        self.longest.iter().try_for_each(|(what, time)| writeln!(f, "{time:7.2} s {what}"))?;
        writeln!(f, "\nAt the start, in the middle and at the end")?;
        self.footprints.iter().try_for_each(|row| writeln!(f, "  {row}"))
    }
}
