//! After each phase the load is even, the counters are true, and nothing has grown.

use super::{Promise, Violation};
use crate::history::{Entry, Event};
use crate::members::Role;
use crate::snapshot::{Load, Snapshot};

/// Rebalancing leaves a gap of two sessions alone.
const SPREAD: usize = 2;
/// A record for each server and the leader, and a place in its queue for each candidate and holder.
const EPHEMERALS: usize = Role::Server.count() + 1 + Role::HaServer.count() + Role::Holder.count();
/// A record for each program, and the listener's membership.
const PLAIN_EPHEMERALS: usize = Role::Program.count() + Role::Listener.count();
/// A record for each HTTP/2 program, the membership of the listener of each of their two services, and the report of
/// the listener that moves streams.
const HTTP2_EPHEMERALS: usize = Role::Http2Program.count() + 2 + 1;
/// The fewest connections that a plain program may have. With two, it still has a call under way while one is being
/// replaced.
const FEWEST_STREAMS: usize = 2;
/// Descriptors and watches vary by this much with short sessions, probes and turns at the lock.
const SPARE_DESCRIPTORS: usize = 12;
const SPARE_WATCHES: usize = 12;
/// How far memory may rise over its peak in the first quarter of the run, in which code is paged in and the allocator
/// warms up.
const SPARE_KIB: usize = 3 * 1024;

pub fn is_settled(snapshot: &Snapshot) -> bool {
    first_unsettled(snapshot).is_none()
}

pub(super) fn check(history: &[Entry]) -> Vec<Violation> {
    let snapshots = Vec::from_iter(history.iter().filter_map(|entry| match &entry.event {
        Event::Snapshot(snapshot) => Some((entry.at, snapshot)),
        _ => None,
    }));
    if snapshots.len() < 2 {
        return vec![Promise::Progress.broken(0.0, "no snapshot was taken after a fault")];
    }
    let warm =
        Vec::from_iter(snapshots[..=snapshots.len() / 4].iter().map(|(_, snapshot)| *snapshot));
    let mut violations = Vec::new();
    for &(at, snapshot) in &snapshots {
        violations
            .extend(first_unsettled(snapshot).map(|(promise, what)| promise.broken(at, what)));
        violations.extend(growth(snapshot, &warm).map(|what| Promise::NoGrowth.broken(at, what)));
    }
    violations
}

/// The first promise that `snapshot` does not keep, with the reason.
fn first_unsettled(snapshot: &Snapshot) -> Option<(Promise, String)> {
    let servers = snapshot.loads_of(Role::Server);
    let pair = snapshot.loads_of(Role::HaServer);
    let programs = snapshot.loads_of(Role::Program);
    let http2 = Vec::from_iter(snapshot.loads_of(Role::Http2Program));
    let ephemerals = EPHEMERALS
        + programs.clone().next().map_or(0, |_| PLAIN_EPHEMERALS)
        + if http2.is_empty() { 0 } else { HTTP2_EPHEMERALS };
    let is_true = |load: &Load| load.published == [load.connections];
    let stands_by = |load: &Load| load.published.is_empty() && load.connections == 0;
    let held = |role: Role| role.count() * role.sessions();
    let counts = Vec::from_iter(servers.clone().map(|load| load.connections));
    let spread = counts.iter().max()? - counts.iter().min()?;

    let leaders = pair.clone().filter(|it| !stands_by(it));
    let mut registered =
        servers.chain(programs.clone()).chain(http2.iter().copied()).chain(leaders);
    let is_uneven = |pair: &&[&Load]| pair[0].connections.abs_diff(pair[1].connections) > SPREAD;
    if let Some(load) = registered.find(|it| !is_true(it)) {
        let Load { server, connections, published } = load;
        Some((
            Promise::TrueCounters,
            format!("{server} has {connections}, and publishes {published:?}"),
        ))
    } else if counts.iter().sum::<usize>() != held(Role::Client) {
        Some((Promise::TrueCounters, format!("{counts:?} are not the sessions that clients hold")))
    } else if spread > SPREAD {
        Some((Promise::Even, format!("the servers have {counts:?} after {:.0} s", snapshot.after)))
    } else if let Some(pair) = http2.chunks_exact(2).find(is_uneven) {
        let counts = [pair[0].connections, pair[1].connections];
        Some((
            Promise::Even,
            format!("the programs of {} have {counts:?}", pair[0].server.service()),
        ))
    } else if pair.clone().next().is_some()
        && !pair.filter(|it| !stands_by(it)).map(|it| it.connections).eq([held(Role::HaClient)])
    {
        Some((Promise::OneHolder, "the pair's sessions are not all on one leader".into()))
    } else if snapshot.ephemerals > ephemerals {
        Some((Promise::NoGrowth, format!("{} ephemeral znodes", snapshot.ephemerals)))
    } else if snapshot.increments == Some(0) {
        Some((Promise::Progress, format!("no holder has written in {:.0} s", snapshot.after)))
    } else {
        let idle = programs.clone().find(|it| it.connections < FEWEST_STREAMS)?;
        Some((Promise::Even, format!("{} has only {} connections", idle.server, idle.connections)))
    }
}

/// What has grown past its peak in the `warm` snapshots.
fn growth(snapshot: &Snapshot, warm: &[&Snapshot]) -> impl Iterator<Item = String> {
    let mut grown = Vec::new();
    let mut compare = |what: &str, spare: usize, measure: &dyn Fn(&Snapshot) -> Option<usize>| {
        let peak = warm.iter().filter_map(|snapshot| measure(snapshot)).max();
        if let Some((now, peak)) =
            measure(snapshot).zip(peak).filter(|(now, peak)| *now > peak + spare)
        {
            grown.push(format!("{what}: {now}, up from {peak}"));
        }
    };
    // The holders' counter may be made after the first snapshot.
    compare("persistent znodes", 1, &|snapshot| Some(snapshot.persistents));
    compare("watches", SPARE_WATCHES, &|snapshot| Some(snapshot.watches));
    for worker in snapshot.footprints.iter().map(|footprint| footprint.worker) {
        let own = |snapshot: &Snapshot| {
            snapshot.footprints.iter().find(|it| it.worker == worker).copied()
        };
        compare(&format!("KiB of {worker}"), SPARE_KIB, &|snapshot| {
            Some(own(snapshot)?.resident_kib)
        });
        let descriptors = format!("descriptors of {worker}");
        compare(&descriptors, SPARE_DESCRIPTORS, &|snapshot| Some(own(snapshot)?.descriptors));
    }
    grown.into_iter()
}
