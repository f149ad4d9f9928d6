//! No HTTP/2 stream breaks or carries a wrong byte, whether its sidecars are upgraded or reloaded or it is moved.

use std::collections::HashMap;

use super::{Promise, Timeline, Violation};
use crate::history::{Entry, Event, Seconds};
use crate::members::{Member, Role};
use crate::schedule::Kind;

/// A stream that a drain has asked to leave finishes its call first, so it may move this long after the drain.
const LATE_MOVE: Seconds = 3.0;

/// What the history tells of one stream.
struct Stream {
    program: Member,
    first_call: Seconds,
    last_call: Seconds,
    moved: Option<Seconds>,
}

pub(super) fn check(history: &[Entry], faults: &Timeline) -> Vec<Violation> {
    let mut violations = Vec::new();
    let mut streams = HashMap::new();
    for &Entry { at, by, ref event } in history {
        match (by, event) {
            (Some(program @ Member(Role::Http2Program, _)), Event::Ran { request, .. }) => {
                let new = Stream { program, first_call: at, last_call: at, moved: None };
                streams.entry(request.0).or_insert(new).last_call = at;
            }
            (_, Event::StreamMoved { stream }) => {
                streams.entry(*stream).and_modify(|stream| stream.moved = Some(at));
            }
            (Some(by), Event::StreamBroke(why)) => {
                violations
                    .push(Promise::IntactStreams.broken(at, format!("{by} lost a stream: {why}")));
            }
            (Some(by), Event::Corrupted(what)) => {
                violations.push(Promise::IntactStreams.broken(at, format!("{by} read {what}")));
            }
            _ => {}
        }
    }

    // A fault that has met no stream has tested nothing.
    for (fault, from, until) in faults.periods() {
        let has_met = |stream: &Stream| match fault.kind {
            Kind::Drain => {
                let is_in_time = |at| (from..until + LATE_MOVE).contains(&at);
                stream.program == fault.target && stream.moved.is_some_and(is_in_time)
            }
            _ => stream.first_call < from && stream.last_call > until,
        };
        let complaint = match fault.kind {
            Kind::Drain => "moved no stream",
            Kind::Upgrade | Kind::Reload => "had no stream that made calls before and after it",
            _ => continue,
        };
        if !streams.values().any(has_met) {
            violations.push(Promise::Progress.broken(from, format!("{fault} {complaint}")));
        }
    }
    violations
}
