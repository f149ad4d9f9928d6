use super::*;

fn first(count: usize, seed: u64) -> Vec<Vec<Cue>> {
    episodes(seed, Victims::ALL).take(count).collect()
}

fn find(cues: &[Cue], harm: Harm) -> Option<&Cue> {
    cues.iter().find(|cue| cue.fault.harm == harm)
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
    for cues in first(1000, 1).into_iter().chain(episodes(1, Victims::SESSIONS).take(1000)) {
        for now in cues.iter().map(|cue| cue.from) {
            let struck = cues.iter().filter(|cue| (cue.from..cue.until).contains(&now));
            assert!(struck.filter(|cue| cue.fault.victim.0 == Role::Server).count() <= 2);
        }
    }
}

#[test]
fn other_limits_are_followed_by_a_cut_of_every_contender_and_then_by_the_usual_ones() {
    let schedule = first(1000, 1);
    for limits in [SessionLimits::Lower, SessionLimits::Higher] {
        let changes =
            schedule.windows(3).filter(|it| find(&it[0], Harm::Reconfigure(limits)).is_some());
        assert_ne!(changes.clone().count(), 0);
        for episodes in changes {
            let expires = |cue: &Cue| cue.until - cue.from > limits.granted();
            let is_cut =
                |member| episodes[1].iter().any(|it| it.fault.victim == member && expires(it));
            assert!(contenders().all(is_cut));
            let back = |cue: &&Cue| cue.fault.harm == Harm::Reconfigure(SessionLimits::Usual);
            assert_eq!(episodes[2].iter().filter(back).count(), Role::Node.count());
        }
    }
}

#[test]
fn a_restore_takes_a_session_timeout_and_its_copy_has_the_sessions_of_the_contenders() {
    let schedule = first(1000, 1);
    let restores = schedule.windows(2).filter_map(|it| Some((it, find(&it[1], Harm::Restore)?)));
    assert_ne!(restores.clone().count(), 0);
    for (episodes, restore) in restores {
        assert!(restore.until - restore.from > SESSION_TIMEOUT);
        assert!(find(&episodes[0], Harm::BackUp).is_some());
        let is_spared = |member| episodes.iter().flatten().all(|cue| cue.fault.victim != member);
        assert!(contenders().all(is_spared));
    }
}

/// Six episodes fit into the minute that `.ci/run` gives this seed.
#[test]
fn seed_1_begins_with_stopped_programs_lower_limits_and_a_restore() {
    let cues = first(6, 1).concat();
    let stopped = cues.iter().map(|cue| cue.fault.victim).filter(|it| it.0 == Role::Program);
    assert_eq!(Vec::from_iter(stopped.map(Member::is_forwarded)), [false, true]);
    assert!(find(&cues, Harm::Reconfigure(SessionLimits::Lower)).is_some());
    assert!(find(&cues, Harm::Restore).is_some());
}
