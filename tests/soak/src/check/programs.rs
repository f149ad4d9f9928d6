//! No call that a plain program has begun is cut, even while the program stops with its port closed.

use std::collections::HashMap;

use super::{Promise, Violation};
use crate::history::{Entry, Event, Outcome, RequestId, Seconds};
use crate::members::{Member, PROGRAM_DRAIN, Role};
use crate::schedule::{Fault, Kind};

const DRAIN: Seconds = PROGRAM_DRAIN.as_secs_f64();

/// A call that a program began, and how it ended for its client.
pub(crate) struct Call<'a> {
    request: RequestId,
    pub(crate) program: Member,
    pub(crate) began: Seconds,
    pub(crate) ended: Seconds,
    pub(crate) outcome: &'a Outcome,
}

pub(crate) fn calls(history: &[Entry]) -> impl Iterator<Item = Call<'_>> {
    let begun = history.iter().filter_map(|entry| match (entry.by, &entry.event) {
        (Some(program @ Member(Role::Program, _)), Event::Ran { request, .. }) => {
            Some((*request, (program, entry.at)))
        }
        _ => None,
    });
    let begun = HashMap::<_, _>::from_iter(begun);
    history.iter().filter_map(move |entry| {
        let Event::Ended { request, ref outcome } = entry.event else { return None };
        let (program, began) = *begun.get(&request)?;
        Some(Call { request, program, began, ended: entry.at, outcome })
    })
}

pub(super) fn check(history: &[Entry]) -> Vec<Violation> {
    let calls = Vec::from_iter(calls(history));
    let cut = |&Call { request, program, began, ended, outcome }: &Call| {
        let Outcome::MayHaveRun(cause) = outcome else { return None };
        let what =
            format!("{request:?} was cut {:.1} s after {program} began it: {cause}", ended - began);
        Some(Promise::GracefulStop.broken(ended, what))
    };
    // A program that is stopped with no call under way does not test the graceful stop.
    let idle = |&Entry { at, ref event, .. }: &Entry| {
        let Event::Injected(Fault { kind: Kind::Stop, target: program @ Member(Role::Program, _) }) =
            *event
        else {
            return None;
        };
        let midway = at + DRAIN / 2.0;
        let is_last = |call: &Call| match call.outcome {
            Outcome::Answered => call.began < midway && call.ended > midway,
            _ => call.began < midway && call.ended > at,
        };
        let was_busy = calls.iter().filter(|call| call.program == program).any(is_last);
        (!was_busy).then(|| {
            Promise::Progress.broken(at, format!("{program} stopped with no call under way"))
        })
    };
    calls.iter().filter_map(cut).chain(history.iter().filter_map(idle)).collect()
}
