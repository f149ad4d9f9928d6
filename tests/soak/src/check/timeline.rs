//! Which faults were in force when.

use crate::history::{Entry, Event, Seconds};
use crate::members::Member;
use crate::schedule::{Fault, Kind};

pub(crate) struct Timeline(Vec<(Fault, Seconds, Seconds)>);

impl Timeline {
    pub(crate) fn of(history: &[Entry]) -> Self {
        let mut periods = Vec::new();
        for entry in history {
            match entry.event {
                Event::Injected(fault) => periods.push((fault, entry.at, Seconds::INFINITY)),
                Event::Healed(fault) => {
                    if let Some((.., until)) = periods.iter_mut().rfind(|(it, ..)| *it == fault) {
                        *until = entry.at;
                    }
                }
                _ => {}
            }
        }
        Self(periods)
    }

    /// Each fault, with the times at which it began and ended.
    pub(crate) fn periods(&self) -> impl Iterator<Item = (Fault, Seconds, Seconds)> {
        self.0.iter().copied()
    }

    /// The faults that were in force at some moment of this time.
    pub(crate) fn during(&self, from: Seconds, to: Seconds) -> impl Iterator<Item = Fault> {
        let overlapping = self.0.iter().filter(move |period| period.1 <= to && period.2 >= from);
        overlapping.map(|(fault, ..)| *fault)
    }

    /// How often the ensemble had been started on a copy by then. Tokens and data compare only within one
    /// generation.
    pub(crate) fn generation(&self, at: Seconds) -> usize {
        let restores = self.0.iter().filter(|(fault, ..)| fault.kind == Kind::Restore);
        restores.filter(|(.., until)| *until <= at).count()
    }

    pub(crate) fn has(&self, kind: Kind, target: Member, from: Seconds, to: Seconds) -> bool {
        self.during(from, to).any(|fault| fault == Fault { kind, target })
    }
}
