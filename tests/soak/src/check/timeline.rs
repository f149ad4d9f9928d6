//! Which faults were in force when.

use crate::cast::Member;
use crate::history::{Entry, Event, Seconds};
use crate::schedule::{Fault, Harm};

pub(crate) struct Timeline(Vec<(Fault, Seconds, Seconds)>);

impl Timeline {
    pub(crate) fn of(history: &[Entry]) -> Self {
        let mut spells = Vec::new();
        for entry in history {
            match entry.event {
                Event::Struck(fault) => spells.push((fault, entry.at, Seconds::INFINITY)),
                Event::Healed(fault) => {
                    if let Some((.., until)) = spells.iter_mut().rfind(|(it, ..)| *it == fault) {
                        *until = entry.at;
                    }
                }
                _ => {}
            }
        }
        Self(spells)
    }

    /// The faults that were in force at some moment of this time.
    pub(crate) fn during(&self, from: Seconds, to: Seconds) -> impl Iterator<Item = Fault> {
        let overlapping = self.0.iter().filter(move |spell| spell.1 <= to && spell.2 >= from);
        overlapping.map(|(fault, ..)| *fault)
    }

    /// How often the ensemble had been started on a copy by then. Tokens and data compare only within one
    /// generation.
    pub(crate) fn generation(&self, at: Seconds) -> usize {
        let restores = self.0.iter().filter(|(fault, ..)| fault.harm == Harm::Restore);
        restores.filter(|(.., until)| *until <= at).count()
    }

    pub(crate) fn has(&self, harm: Harm, victim: Member, from: Seconds, to: Seconds) -> bool {
        self.during(from, to).any(|fault| fault == Fault { harm, victim })
    }
}
