//! Only a fault on a session's own path ends or stalls it, and then for less time than ZooKeeper
//! would take to notice. The active/standby pair makes neither promise.

use std::collections::HashMap;

use super::{Promise, Timeline, Violation};
use crate::history::{Entry, Event, Outcome, Seconds};
use crate::members::{HEARTBEAT, Member, Role, SESSION_TIMEOUT};
use crate::schedule::Kind;

/// The soonest that ZooKeeper could expire a session, since its clients send three pings per session timeout.
const STALL: Seconds = SESSION_TIMEOUT.as_secs_f64() * 2.0 / 3.0;
/// How long a peer must be silent before it is given up. That can also happen this long after its fault has healed.
pub(super) const SILENCE: Seconds = HEARTBEAT.as_secs_f64() * 3.0;

/// A time in which a session had no reply, or a client waited for a new session.
pub(crate) struct Wait {
    pub(crate) client: Member,
    pub(crate) from: Seconds,
    pub(crate) to: Seconds,
}

pub(crate) fn waits(history: &[Entry]) -> impl Iterator<Item = Wait> {
    let mut served = HashMap::new();
    history.iter().filter_map(move |&Entry { at, by, ref event }| {
        let from = match *event {
            Event::Opened { session, waited } => {
                served.insert(session, at);
                at - waited
            }
            Event::Ended { request, outcome: Outcome::Answered } => served.insert(request.0, at)?,
            _ => return None,
        };
        Some(Wait { client: by?, from, to: at })
    })
}

pub(super) fn check(history: &[Entry], faults: &Timeline) -> Vec<Violation> {
    let stalls = waits(history).filter(|wait| wait.client.0 == Role::Client);
    let mut violations = Vec::from_iter(stalls.filter_map(|wait| stall(&wait, faults)));
    for &Entry { at, by, ref event } in history {
        let Some(client @ Member(Role::Client, _)) = by else { continue };
        let was_frozen = || faults.has(Kind::Freeze, client, at - SILENCE, at);
        let had_fault = |server| {
            let mut recent = faults.during(at - SILENCE, at);
            recent.any(|fault| fault.target == server && fault.strands_sessions())
        };
        let what = match event {
            Event::Lost { server, cause, .. } if !was_frozen() && !had_fault(*server) => {
                format!("{client} lost a session on {server}, which was well: {cause}")
            }
            Event::Unopened(why) if !was_frozen() => format!("{client} got no session: {why}"),
            _ => continue,
        };
        violations.push(Promise::ZooKeeperOffThePath.broken(at, what));
    }
    violations
}

fn stall(&Wait { client, from, to }: &Wait, faults: &Timeline) -> Option<Violation> {
    if to - from < STALL || faults.has(Kind::Freeze, client, from, to) {
        return None;
    }
    let what = format!("a session of {client} waited for {:.2} s", to - from);
    // A session can fail over to a server that gets a fault next, so each further such server allows more time.
    match faults.during(from, to).filter(|fault| fault.strands_sessions()).count() {
        0 => Some(Promise::ZooKeeperOffThePath.broken(to, what)),
        servers if to - from > STALL + SILENCE * (servers - 1) as f64 => {
            Some(Promise::FailoverDoesNotWait.broken(to, what))
        }
        _ => None,
    }
}
