use super::*;

fn first(count: usize, seed: u64) -> Vec<Vec<TimedFault>> {
    phases(seed, Targets::ALL).take(count).collect()
}

fn find(faults: &[TimedFault], kind: Kind) -> Option<&TimedFault> {
    faults.iter().find(|timed| timed.fault.kind == kind)
}

fn contenders() -> impl Iterator<Item = Member> {
    Role::Holder.members().chain(Role::HaServer.members())
}

#[test]
fn a_seed_fixes_the_schedule() {
    assert_eq!(first(20, 7), first(20, 7));
    assert_ne!(first(20, 7), first(20, 8));
}

#[test]
fn half_the_servers_are_always_spared() {
    for faults in first(1000, 1).into_iter().chain(phases(1, Targets::SESSIONS).take(1000)) {
        for now in faults.iter().map(|timed| timed.from) {
            let active = faults.iter().filter(|timed| (timed.from..timed.until).contains(&now));
            assert!(active.filter(|timed| timed.fault.target.0 == Role::Server).count() <= 2);
        }
    }
}

#[test]
fn other_limits_are_followed_by_a_cut_of_every_contender_and_then_by_the_usual_ones() {
    let schedule = first(1000, 1);
    for limits in [SessionLimits::Lower, SessionLimits::Higher] {
        let changes =
            schedule.windows(3).filter(|it| find(&it[0], Kind::Reconfigure(limits)).is_some());
        assert_ne!(changes.clone().count(), 0);
        for phases in changes {
            let expires = |timed: &TimedFault| timed.until - timed.from > limits.granted();
            let is_cut =
                |member| phases[1].iter().any(|it| it.fault.target == member && expires(it));
            assert!(contenders().all(is_cut));
            let back =
                |timed: &&TimedFault| timed.fault.kind == Kind::Reconfigure(SessionLimits::Usual);
            assert_eq!(phases[2].iter().filter(back).count(), Role::Node.count());
        }
    }
}

#[test]
fn a_restore_takes_a_session_timeout_and_its_copy_has_the_sessions_of_the_contenders() {
    let schedule = first(1000, 1);
    let restores = schedule.windows(2).filter_map(|it| Some((it, find(&it[1], Kind::Restore)?)));
    assert_ne!(restores.clone().count(), 0);
    for (phases, restore) in restores {
        assert!(restore.until - restore.from > SESSION_TIMEOUT);
        assert!(find(&phases[0], Kind::BackUp).is_some());
        let is_spared = |member| phases.iter().flatten().all(|timed| timed.fault.target != member);
        assert!(contenders().all(is_spared));
    }
}

/// Six phases fit into the minute that `.ci/run` gives this seed.
#[test]
fn seed_1_begins_with_stopped_programs_deployed_agents_lower_limits_and_a_restore() {
    let faults = first(6, 1).concat();
    let stopped = faults.iter().map(|timed| timed.fault.target).filter(|it| it.0 == Role::Program);
    assert_eq!(Vec::from_iter(stopped.map(Member::is_forwarded)), [false, true]);
    assert!(find(&faults, Kind::Reconfigure(SessionLimits::Lower)).is_some());
    for kind in [Kind::Restore, Kind::Upgrade, Kind::Reload, Kind::Drain] {
        assert!(find(&faults, kind).is_some(), "{kind:?}");
    }
}
