//! No holder or leader is told that it holds once a successor has been.

use std::collections::{BTreeMap, HashMap};

use super::{Promise, Timeline, Violation};
use crate::history::{Entry, Event, Seconds};
use crate::members::Member;

/// How long the lock or the lead may be vacant, which is longer than a phase and the recovery from it.
const VACANCY: Seconds = 30.0;

/// The check of the holder of `token` said yes at some moment from `asked` to `told`.
pub(crate) struct Claim {
    pub(crate) by: Member,
    pub(crate) token: u64,
    pub(crate) asked: Seconds,
    pub(crate) told: Seconds,
}

/// The claims of the lock's holders and those of the pair's leaders, each list in order of `told`.
pub(crate) fn claims(history: &[Entry]) -> [(&'static str, Vec<Claim>); 2] {
    let mut lock = Vec::new();
    let mut lead = Vec::new();
    let mut sent = HashMap::new();
    let mut last_run = HashMap::new();
    for entry in history {
        let (told, Some(by)) = (entry.at, entry.by) else { continue };
        match entry.event {
            Event::Held { token, asked } => lock.push(Claim { by, token, asked, told }),
            Event::Sent { request, .. } => drop(sent.insert(request, told)),
            // A leader checks its lease before it runs a request. That is after the request was sent, and
            // after the session's last one began, since each handler sleeps.
            Event::Ran { request, term: Some(token) } => {
                let last = last_run.insert((request.0, token), told).unwrap_or_default();
                lead.extend(sent.get(&request).map(|sent| Claim {
                    by,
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

pub(super) fn check(history: &[Entry], faults: &Timeline) -> Vec<Violation> {
    let mut violations = Vec::new();
    let start = history.first().map(|it| it.at);
    let end = history.last().map(|it| it.at);
    for (what, claims) in claims(history) {
        for claims in by_generation(&claims, faults).values() {
            violations.extend(overlaps(what, claims));
            violations.extend(shared_tokens(what, claims));
        }
        let times =
            Vec::from_iter(start.into_iter().chain(claims.iter().map(|it| it.told)).chain(end));
        for pair in times.windows(2).filter(|pair| claims.is_empty() || pair[1] - pair[0] > VACANCY)
        {
            let vacancy = format!("nobody had {what} for {:.0} s", pair[1] - pair[0]);
            violations.push(Promise::Progress.broken(pair[0], vacancy));
        }
    }
    violations
}

/// The claims of each generation of the ensemble's data, since tokens may repeat from one to the next.
///
/// No lease outlasts the outage of a restore. A claim on one that did would fall in the next generation, and
/// conflict with the holders there. A claim that spans a restore may be of either, and so proves nothing.
fn by_generation<'a>(claims: &'a [Claim], faults: &Timeline) -> BTreeMap<usize, Vec<&'a Claim>> {
    let mut generations = BTreeMap::<_, Vec<_>>::new();
    for claim in claims {
        let generation = faults.generation(claim.told);
        if faults.generation(claim.asked) == generation {
            generations.entry(generation).or_default().push(claim);
        }
    }
    generations
}

/// Finds claims that were made after a claim with a higher token. That also covers a new token that is lower than its
/// predecessor's, which would defeat any fence.
fn overlaps(what: &str, claims: &[&Claim]) -> Vec<Violation> {
    let highest = Vec::from_iter(claims.iter().scan(0, |highest, claim| {
        *highest = claim.token.max(*highest);
        Some(*highest)
    }));
    let overlap = |claim: &&Claim| {
        let before = claims.partition_point(|other| other.told < claim.asked);
        let successor = highest[..before].last().filter(|it| **it > claim.token)?;
        let Claim { by, token, told, .. } = claim;
        let overlap = format!("{by} held {what} with token {token} after {successor} did");
        Some(Promise::OneHolder.broken(*told, overlap))
    };
    claims.iter().filter_map(overlap).collect()
}

fn shared_tokens(what: &str, claims: &[&Claim]) -> Vec<Violation> {
    let mut owners = HashMap::new();
    let shared = |&&Claim { by, token, told, .. }: &&Claim| {
        let owner = *owners.entry(token).or_insert(by);
        let shared = || format!("{by} held {what} with token {token}, as {owner} did");
        (owner != by).then(|| Promise::OneHolder.broken(told, shared()))
    };
    claims.iter().filter_map(shared).collect()
}
