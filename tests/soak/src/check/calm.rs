//! After each episode the load is even, the counters are true, and nothing has grown.

use super::{Breach, Promise};
use crate::cast::Role;
use crate::census::{Census, Load};
use crate::history::{Entry, Event};

/// Rebalancing leaves a gap of two sessions alone.
const SPREAD: usize = 2;
/// A record for each server and the leader, and a place in its queue for each candidate and holder.
const EPHEMERALS: usize = Role::Server.count() + 1 + Role::HaServer.count() + Role::Holder.count();
/// A record for each program, and the listener's membership.
const PLAIN_EPHEMERALS: usize = Role::Program.count() + Role::Listener.count();
/// With two, a program still has a call under way while one connection is being replaced.
const FEWEST_STREAMS: usize = 2;
/// What comes and goes with visitors, probes and turns at the lock.
const SPARE_DESCRIPTORS: usize = 12;
const SPARE_WATCHES: usize = 12;
/// Over the peak of the first quarter of the run, in which code is paged in and the allocator warms up.
const SPARE_KIB: usize = 3 * 1024;

pub fn is_settled(census: &Census) -> bool {
    unrest(census).is_none()
}

pub(super) fn check(history: &[Entry]) -> Vec<Breach> {
    let censuses = Vec::from_iter(history.iter().filter_map(|entry| match &entry.event {
        Event::Census(census) => Some((entry.at, census)),
        _ => None,
    }));
    if censuses.len() < 2 {
        return vec![Promise::Progress.broken(0.0, "no census was taken after a fault")];
    }
    let warm = Vec::from_iter(censuses[..=censuses.len() / 4].iter().map(|(_, census)| *census));
    let mut breaches = Vec::new();
    for &(at, census) in &censuses {
        breaches.extend(unrest(census).map(|(promise, what)| promise.broken(at, what)));
        breaches.extend(growth(census, &warm).map(|what| Promise::NoGrowth.broken(at, what)));
    }
    breaches
}

/// The first thing that has yet to come right.
fn unrest(census: &Census) -> Option<(Promise, String)> {
    let servers = census.loads_of(Role::Server);
    let pair = census.loads_of(Role::HaServer);
    let programs = census.loads_of(Role::Program);
    let ephemerals = EPHEMERALS + programs.clone().next().map_or(0, |_| PLAIN_EPHEMERALS);
    let is_true = |load: &Load| load.published == [load.connections];
    let stands_by = |load: &Load| load.published.is_empty() && load.connections == 0;
    let held = |role: Role| role.count() * role.sessions();
    let counts = Vec::from_iter(servers.clone().map(|load| load.connections));
    let spread = counts.iter().max()? - counts.iter().min()?;

    let leaders = pair.clone().filter(|it| !stands_by(it));
    if let Some(load) = servers.chain(programs.clone()).chain(leaders).find(|it| !is_true(it)) {
        let Load { server, connections, published } = load;
        Some((
            Promise::TrueCounters,
            format!("{server} has {connections}, and publishes {published:?}"),
        ))
    } else if counts.iter().sum::<usize>() != held(Role::Client) {
        Some((Promise::TrueCounters, format!("{counts:?} are not the sessions that clients hold")))
    } else if spread > SPREAD {
        Some((Promise::Even, format!("the servers have {counts:?} after {:.0} s", census.after)))
    } else if pair.clone().next().is_some()
        && !pair.filter(|it| !stands_by(it)).map(|it| it.connections).eq([held(Role::HaClient)])
    {
        Some((Promise::OneHolder, "the pair's sessions are not all on one leader".into()))
    } else if census.ephemerals > ephemerals {
        Some((Promise::NoGrowth, format!("{} ephemeral znodes", census.ephemerals)))
    } else if census.increments == Some(0) {
        Some((Promise::Progress, format!("no holder has written in {:.0} s", census.after)))
    } else {
        let idle = programs.clone().find(|it| it.connections < FEWEST_STREAMS)?;
        Some((Promise::Even, format!("{} has only {} connections", idle.server, idle.connections)))
    }
}

/// What has grown past its peak in the `warm` censuses.
fn growth(census: &Census, warm: &[&Census]) -> impl Iterator<Item = String> {
    let mut grown = Vec::new();
    let mut compare = |what: &str, spare: usize, measure: &dyn Fn(&Census) -> Option<usize>| {
        let peak = warm.iter().filter_map(|census| measure(census)).max();
        if let Some((now, peak)) =
            measure(census).zip(peak).filter(|(now, peak)| *now > peak + spare)
        {
            grown.push(format!("{what}: {now}, up from {peak}"));
        }
    };
    // The holders' counter may be made after the first census.
    compare("persistent znodes", 1, &|census| Some(census.persistents));
    compare("watches", SPARE_WATCHES, &|census| Some(census.watches));
    for actor in census.footprints.iter().map(|footprint| footprint.actor) {
        let own = |census: &Census| census.footprints.iter().find(|it| it.actor == actor).copied();
        compare(&format!("KiB of {actor}"), SPARE_KIB, &|census| Some(own(census)?.resident_kib));
        let descriptors = format!("descriptors of {actor}");
        compare(&descriptors, SPARE_DESCRIPTORS, &|census| Some(own(census)?.descriptors));
    }
    grown.into_iter()
}
