//! Each request ends once, and what its client is told agrees with what the handlers ran.

use std::collections::HashMap;

use super::sessions::SILENCE;
use super::{Promise, Timeline, Violation};
use crate::history::{Entry, Event, Outcome, RequestId, Seconds};
use crate::members::{Member, Role};
use crate::schedule::{Fault, Kind};

/// A request and the loss of its session are recorded by different tasks, in either order.
const SKEW: Seconds = 0.5;

#[derive(Default)]
struct RequestLog<'a> {
    sent: Option<(Seconds, Member, bool)>,
    runs: usize,
    /// The server that ran it last.
    server: Option<Member>,
    ends: Vec<(Seconds, &'a Outcome)>,
}

pub(super) fn check(history: &[Entry], faults: &Timeline) -> Vec<Violation> {
    let mut logs = HashMap::<RequestId, RequestLog>::new();
    let mut losses = HashMap::<u64, Vec<Seconds>>::new();
    for &Entry { at, by, ref event } in history {
        match *event {
            Event::Sent { request, idempotent } => {
                logs.entry(request).or_default().sent = by.map(|by| (at, by, idempotent));
            }
            Event::Ran { request, .. } => {
                let log = logs.entry(request).or_default();
                log.runs += 1;
                log.server = by;
            }
            Event::Ended { request, ref outcome } => {
                logs.entry(request).or_default().ends.push((at, outcome));
            }
            Event::Lost { session, .. } => losses.entry(session).or_default().push(at),
            _ => {}
        }
    }
    let violation = |(request, log): (&RequestId, &RequestLog)| {
        let flaw = log.flaw(losses.get(&request.0).map_or(&[], Vec::as_slice), faults)?;
        let at = log.sent.map_or(0.0, |(at, ..)| at);
        Some(Promise::NoSilentLoss.broken(at, format!("{request:?} {flaw}: {:?}", log.ends)))
    };
    let mut violations = Vec::from_iter(logs.iter().filter_map(violation));
    if logs.is_empty() {
        violations.push(Promise::Progress.broken(0.0, "no request was sent"));
    }
    violations
}

impl RequestLog<'_> {
    fn flaw(&self, losses: &[Seconds], faults: &Timeline) -> Option<&'static str> {
        /// No request takes this long, so a kill of its client that comes later does not excuse a missing end.
        const LONGEST: Seconds = 20.0;

        let Some((sent, client, idempotent)) = self.sent else { return Some("was never sent") };
        if self.runs > 1 && !idempotent {
            return Some("ran twice");
        }
        let (ended, outcome) = match self.ends[..] {
            [end] => end,
            [] if faults.has(Kind::Kill, client, sent, sent + LONGEST) => return None,
            [] => return Some("never ended"),
            _ => return Some("ended twice"),
        };
        let was_cut = losses.iter().any(|lost| (sent - SKEW..=ended + SKEW).contains(lost));
        // A straggler's connection can be cut when its session is no longer on it.
        let was_stranded =
            self.server.filter(|server| server.is_concurrent()).is_some_and(|server| {
                faults.during(sent - SILENCE, ended).any(|fault| {
                    fault.target == server && fault.strands_sessions()
                        || fault == Fault { kind: Kind::Freeze, target: client }
                })
            });
        match outcome {
            Outcome::Garbled => Some("got another's reply"),
            Outcome::Answered => (self.runs == 0).then_some("was answered, and never ran"),
            Outcome::DidNotRun(_) if self.runs > 0 => {
                Some("ran, and its client was told otherwise")
            }
            // The pair is out of service whenever ZooKeeper is.
            _ if client.0 == Role::HaClient => None,
            // A plain call is never retried, so it may fail. `programs` judges those that a program had begun.
            _ if client.0 == Role::PlainClient => None,
            // An HTTP/2 call fails only with its stream, which `streams` judges.
            _ if client.0 == Role::Http2Client => None,
            _ if idempotent => Some("failed, though it could be sent again"),
            _ => (!was_cut && !was_stranded).then_some("failed, though its session lost no server"),
        }
    }
}
