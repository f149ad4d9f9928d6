//! No holder or leader is told that it holds once a successor has been, and fenced writes lose no update.

use std::collections::{HashMap, HashSet};

use super::{Breach, Promise};
use crate::history::{Counter, Entry, Event, Landed, Seconds};

/// Longer than an episode and the recovery from it.
const VACANCY: Seconds = 30.0;

/// The check of the holder of `token` said yes at some moment from `asked` to `told`.
pub(crate) struct Claim {
    pub(crate) token: u64,
    pub(crate) asked: Seconds,
    pub(crate) told: Seconds,
}

/// Those of the lock's holders and of the pair's leaders, each in order of `told`.
pub(crate) fn claims(history: &[Entry]) -> [(&'static str, Vec<Claim>); 2] {
    let (mut lock, mut lead, mut sent) = (Vec::new(), Vec::new(), HashMap::new());
    let mut last_run = HashMap::new();
    for entry in history {
        let told = entry.at;
        match entry.event {
            Event::Held { token, asked } => lock.push(Claim { token, asked, told }),
            Event::Sent { request, .. } => drop(sent.insert(request, told)),
            // A leader checks its lease before it runs a request. That is after the request was sent, and
            // after the session's last one began, since each handler sleeps.
            Event::Ran { request, term: Some(token) } => {
                let last = last_run.insert((request.0, token), told).unwrap_or_default();
                lead.extend(sent.get(&request).map(|sent| Claim {
                    token,
                    asked: sent.max(last),
                    told,
                }));
            }
            _ => {}
        }
    }
    [("the lock", lock), ("the lead", lead)]
}

pub(super) fn check(history: &[Entry]) -> Vec<Breach> {
    let mut breaches = lost_updates(history);
    let (start, end) = (history.first().map(|it| it.at), history.last().map(|it| it.at));
    for (what, claims) in claims(history) {
        breaches.extend(overlaps(what, &claims));
        let times =
            Vec::from_iter(start.into_iter().chain(claims.iter().map(|it| it.told)).chain(end));
        for pair in times.windows(2).filter(|pair| claims.is_empty() || pair[1] - pair[0] > VACANCY)
        {
            let vacancy = format!("nobody had {what} for {:.0} s", pair[1] - pair[0]);
            breaches.push(Promise::Progress.broken(pair[0], vacancy));
        }
    }
    breaches
}

/// Also finds a token that is lower than its predecessor's, which would defeat any fence.
fn overlaps(what: &str, claims: &[Claim]) -> Vec<Breach> {
    let highest = Vec::from_iter(claims.iter().scan(0, |highest, claim| {
        *highest = claim.token.max(*highest);
        Some(*highest)
    }));
    let overlap = |claim: &Claim| {
        let before = claims.partition_point(|other| other.told < claim.asked);
        let successor = highest[..before].last().filter(|it| **it > claim.token)?;
        let overlap = format!("token {} held {what} after {successor} did", claim.token);
        Some(Promise::OneHolder.broken(claim.told, overlap))
    };
    claims.iter().filter_map(overlap).collect()
}

fn lost_updates(history: &[Entry]) -> Vec<Breach> {
    let writes = history.iter().filter_map(|entry| match entry.event {
        Event::Wrote { token, read, landed } => Some((entry.at, token, read, landed)),
        _ => None,
    });
    let seen = HashSet::<Counter>::from_iter(writes.clone().map(|(_, _, read, _)| read));
    let mut taken = HashSet::new();
    let breach = |(at, token, read, landed): (_, _, Counter, _)| {
        let value = read.value + 1;
        let was_seen = seen.contains(&Counter { value, token });
        let flaw = match landed {
            Landed::No if was_seen => "and was told that it had not",
            _ if landed != Landed::Yes && !was_seen => return None,
            _ if token < read.token => "over a successor's",
            _ if !taken.insert(value) => "as another did, so that an update is lost",
            _ => return None,
        };
        Some(Promise::OneHolder.broken(at, format!("token {token} wrote {value} {flaw}")))
    };
    writes.filter_map(breach).collect()
}
