//! A good history passes, and each way to spoil it breaks the promise that it should.

use super::*;
use crate::history::{Counter, Landed, Outcome, RequestId};
use crate::members::{Member, Role};
use crate::schedule::{Cut, Fault, Kind, SessionLimits};
use crate::snapshot::{Footprint, Load, Snapshot};

const CLIENT: Member = Member(Role::Client, 0);
const HA_CLIENT: Member = Member(Role::HaClient, 0);
const SERVER: Member = Member(Role::Server, 1);
const LEADER: Member = Member(Role::HaServer, 0);
const HOLDER: Member = Member(Role::Holder, 0);
const NODE: Member = Member(Role::Node, 0);
const RIVAL: Member = Member(Role::Holder, 1);
const ENSEMBLE: Member = Member(Role::Ensemble, 0);
const PLAIN_CLIENT: Member = Member(Role::PlainClient, 0);
const OBSERVED: Member = Member(Role::Program, 1);
const FORWARDED: Member = Member(Role::Program, 2);
const AGENT: Member = Member(Role::Agent, 0);
const HTTP2_CLIENT: Member = Member(Role::Http2Client, 0);
const HTTP2_PROGRAM: Member = Member(Role::Http2Program, 0);
const STREAM: u64 = 9;
const SESSION: u64 = 7;

struct Script(Vec<Entry>);

impl Script {
    /// A little of everything in the first second, and a snapshot at either end.
    fn good() -> Self {
        Self(Vec::new())
            .snapshot(0.0, |_| {})
            .add(0.1, CLIENT, Event::Opened { session: SESSION, waited: 0.1 })
            .call(0.2, false, 1, [Outcome::Answered])
            .held(0.3, 5)
            .wrote(0.4, 5, (0, 0), Landed::Yes)
            .led(0.5, 0.6, 3)
            .snapshot(20.0, |_| {})
    }

    fn add(mut self, at: Seconds, by: impl Into<Option<Member>>, event: Event) -> Self {
        self.0.push(Entry { at, by: by.into(), event });
        self
    }

    fn fault(self, kind: Kind, target: Member, from: Seconds, until: Seconds) -> Self {
        let fault = Fault { kind, target };
        self.add(from, None, Event::Injected(fault)).add(until, None, Event::Healed(fault))
    }

    fn snapshot(self, at: Seconds, spoil: impl FnOnce(&mut Snapshot)) -> Self {
        let load = |server, count| Load { server, connections: count, published: vec![count] };
        let mut loads = Vec::from_iter(Role::Server.members().map(|server| load(server, 10)));
        let standby = Load { published: Vec::new(), ..load(Member(Role::HaServer, 1), 0) };
        loads.extend([load(LEADER, 4), standby]);
        loads.extend(Role::Program.members().map(|program| load(program, 3)));
        let footprints = vec![Footprint { worker: CLIENT, resident_kib: 9000, descriptors: 30 }];
        let mut snapshot = Snapshot {
            after: 1.0,
            loads,
            increments: Some(2),
            footprints,
            ephemerals: 14,
            persistents: 15,
            watches: 20,
        };
        spoil(&mut snapshot);
        self.add(at, None, Event::Snapshot(snapshot))
    }

    fn call<const N: usize>(
        self,
        at: Seconds,
        idempotent: bool,
        runs: usize,
        ends: [Outcome; N],
    ) -> Self {
        let request = RequestId(SESSION, self.0.len() as u64);
        let ran = vec![(SERVER, Event::Ran { request, term: None }); runs];
        let ended = ends.map(|outcome| (CLIENT, Event::Ended { request, outcome }));
        let sent = self.add(at, CLIENT, Event::Sent { request, idempotent });
        ran.into_iter().chain(ended).fold(sent, |script, (by, event)| script.add(at, by, event))
    }

    fn answered(self, at: Seconds) -> Self {
        self.call(at, true, 1, [Outcome::Answered])
    }

    fn lost(self, at: Seconds) -> Self {
        self.add(
            at,
            CLIENT,
            Event::Lost { session: SESSION, server: SERVER, cause: "reset".into() },
        )
    }

    fn held(self, at: Seconds, token: u64) -> Self {
        self.held_by(HOLDER, at, token)
    }

    fn held_by(self, holder: Member, at: Seconds, token: u64) -> Self {
        self.add(at, holder, Event::Held { token, asked: at })
    }

    fn wrote(self, at: Seconds, token: u64, read: (u64, u64), landed: Landed) -> Self {
        self.wrote_slowly([at, at], token, read, landed)
    }

    fn wrote_slowly(
        self,
        [began, at]: [Seconds; 2],
        token: u64,
        read: (u64, u64),
        landed: Landed,
    ) -> Self {
        let read = Counter { value: read.0, token: read.1 };
        self.add(at, HOLDER, Event::Wrote { token, began, read, landed })
    }

    /// A call that `program` begins as soon as it is sent, or that none does.
    fn plain_call(
        self,
        program: Option<Member>,
        [sent, ended]: [Seconds; 2],
        outcome: Outcome,
    ) -> Self {
        let request = RequestId(1, self.0.len() as u64);
        let script = self.add(sent, PLAIN_CLIENT, Event::Sent { request, idempotent: false }).add(
            ended,
            PLAIN_CLIENT,
            Event::Ended { request, outcome },
        );
        program
            .into_iter()
            .fold(script, |script, by| script.add(sent, by, Event::Ran { request, term: None }))
    }

    fn http2_call(self, at: Seconds) -> Self {
        let request = RequestId(STREAM, self.0.len() as u64);
        self.add(at, HTTP2_CLIENT, Event::Sent { request, idempotent: false })
            .add(at, HTTP2_PROGRAM, Event::Ran { request, term: None })
            .add(at, HTTP2_CLIENT, Event::Ended { request, outcome: Outcome::Answered })
    }

    fn led(self, sent: Seconds, ran: Seconds, term: u64) -> Self {
        let request = RequestId(0, self.0.len() as u64);
        self.add(sent, HA_CLIENT, Event::Sent { request, idempotent: false })
            .add(ran, LEADER, Event::Ran { request, term: Some(term) })
            .add(ran, HA_CLIENT, Event::Ended { request, outcome: Outcome::Answered })
    }

    fn broken(mut self) -> Vec<Promise> {
        self.0.sort_by(|a, b| a.at.total_cmp(&b.at));
        let mut promises = Vec::from_iter(check(&self.0).iter().map(|violation| violation.promise));
        promises.dedup();
        promises
    }

    #[track_caller]
    fn breaks(self, promise: Promise) {
        assert_eq!(self.broken(), [promise]);
    }

    #[track_caller]
    fn passes(self) {
        assert_eq!(self.broken(), []);
    }
}

fn may_have_run() -> [Outcome; 1] {
    [Outcome::MayHaveRun("lost".into())]
}

fn with_a_killed_server() -> Script {
    Script::good().fault(Kind::Kill, SERVER, 1.0, 8.0).lost(1.1)
}

#[test]
fn doing_nothing_keeps_no_promise() {
    Script::good().passes();
    Script(Vec::new()).breaks(Promise::Progress);
    Script::good().add(1.0, SERVER, Event::Crashed("a panic".into())).breaks(Promise::Progress);
    Script::good().snapshot(60.0, |_| {}).breaks(Promise::Progress);
    let mut never_locked = Script::good();
    never_locked.0.retain(|entry| entry.by != Some(HOLDER));
    never_locked.breaks(Promise::Progress);
}

#[test]
fn an_uneven_snapshot_fails() {
    let with = |counts: [usize; 4]| {
        Script::good().snapshot(21.0, |snapshot| {
            for (load, count) in snapshot.loads.iter_mut().zip(counts) {
                load.connections = count;
                load.published = vec![count];
            }
        })
    };
    with([9, 10, 10, 11]).passes();
    with([8, 10, 11, 11]).breaks(Promise::Even);
    with([10, 10, 10, 11]).breaks(Promise::TrueCounters);
}

#[test]
fn a_wrong_missing_or_doubled_record_fails() {
    for published in [vec![9], vec![], vec![10, 10]] {
        let spoil = |snapshot: &mut Snapshot| snapshot.loads[2].published = published;
        Script::good().snapshot(21.0, spoil).breaks(Promise::TrueCounters);
    }
    let two_leaders = |snapshot: &mut Snapshot| snapshot.loads[5].published = vec![0];
    Script::good().snapshot(21.0, two_leaders).breaks(Promise::OneHolder);
}

#[test]
fn growth_fails() {
    let leaks: [fn(&mut Snapshot); 5] = [
        |snapshot| snapshot.footprints[0].resident_kib += 4000,
        |snapshot| snapshot.footprints[0].descriptors += 20,
        |snapshot| snapshot.ephemerals += 1,
        |snapshot| snapshot.persistents += 2,
        |snapshot| snapshot.watches += 20,
    ];
    for leak in leaks {
        Script::good().snapshot(21.0, leak).breaks(Promise::NoGrowth);
    }
}

#[test]
fn kind_from_zookeeper_fails() {
    let outage = || Script::good().fault(Kind::Kill, NODE, 0.5, 8.0);
    outage().answered(2.0).passes();
    outage().lost(2.0).breaks(Promise::ZooKeeperOffThePath);
    outage().answered(4.0).breaks(Promise::ZooKeeperOffThePath);
    let unopened = Event::Unopened("no servers".into());
    outage().add(2.0, CLIENT, unopened).breaks(Promise::ZooKeeperOffThePath);
    let slow = Event::Opened { session: 8, waited: 5.0 };
    outage().add(8.0, CLIENT, slow).breaks(Promise::ZooKeeperOffThePath);
    let isolated = Script::good().fault(Kind::Isolate(Cut::Both), SERVER, 1.0, 8.0);
    isolated.lost(6.0).breaks(Promise::ZooKeeperOffThePath);
}

#[test]
fn a_failover_as_slow_as_zookeeper_fails() {
    with_a_killed_server().answered(1.5).passes();
    with_a_killed_server().answered(4.0).breaks(Promise::FailoverDoesNotWait);
    let with_two = || with_a_killed_server().fault(Kind::Freeze, Member(Role::Server, 2), 1.0, 8.0);
    with_two().answered(3.5).passes();
    with_two().answered(4.2).breaks(Promise::FailoverDoesNotWait);
    with_a_killed_server().fault(Kind::Freeze, CLIENT, 1.0, 3.9).answered(4.0).passes();
}

#[test]
fn a_lost_doubled_or_misreported_request_fails() {
    use Outcome::{Answered, DidNotRun, Garbled};
    with_a_killed_server().call(1.0, false, 1, may_have_run()).passes();
    with_a_killed_server().call(1.0, true, 2, [Answered]).passes();
    Script::good().call(1.0, false, 1, []).fault(Kind::Kill, CLIENT, 1.1, 2.0).passes();
    for spoiled in [
        with_a_killed_server().call(1.0, false, 1, []),
        with_a_killed_server().call(1.0, false, 1, [Answered, Answered]),
        with_a_killed_server().call(1.0, false, 2, [Answered]),
        with_a_killed_server().call(1.0, false, 0, [Answered]),
        with_a_killed_server().call(1.0, false, 1, [Garbled]),
        with_a_killed_server().call(1.0, false, 1, [DidNotRun("no server".into())]),
        with_a_killed_server().call(1.0, true, 1, may_have_run()),
        Script::good().fault(Kind::Stop, SERVER, 0.9, 2.0).call(1.0, false, 1, may_have_run()),
    ] {
        spoiled.breaks(Promise::NoSilentLoss);
    }
}

#[test]
fn a_check_that_says_held_after_a_successor_fails() {
    Script::good().held(1.0, 6).held(1.1, 5).breaks(Promise::OneHolder);
    Script::good().led(1.0, 1.1, 4).led(1.2, 1.3, 3).breaks(Promise::OneHolder);
    Script::good().led(5.0, 5.1, 4).led(1.0, 7.0, 3).led(1.0, 7.1, 3).breaks(Promise::OneHolder);
    // These asked before they were paused, and only the fence can stop them.
    Script::good().held(5.0, 6).add(7.0, HOLDER, Event::Held { token: 5, asked: 1.0 }).passes();
    Script::good().led(5.0, 5.1, 4).led(1.0, 7.0, 3).passes();
}

#[test]
fn a_write_that_gets_past_the_fence_fails() {
    let succeeded = || Script::good().wrote(5.0, 6, (1, 5), Landed::Yes);
    succeeded().wrote(7.0, 5, (1, 5), Landed::No).passes();
    succeeded().wrote(7.0, 5, (1, 5), Landed::Perhaps).passes();
    succeeded().wrote(7.0, 5, (1, 5), Landed::Yes).breaks(Promise::OneHolder);
    succeeded().wrote(7.0, 5, (2, 6), Landed::Yes).breaks(Promise::OneHolder);
    for landed in [Landed::No, Landed::Perhaps] {
        let seen = succeeded().wrote(7.0, 5, (1, 5), landed).wrote(8.0, 7, (2, 5), Landed::Yes);
        seen.breaks(Promise::OneHolder);
    }
}

#[test]
fn other_session_limits_excuse_no_second_holder() {
    let cut_off = || {
        Script::good()
            .fault(Kind::Reconfigure(SessionLimits::Lower), NODE, 1.0, 2.0)
            .fault(Kind::Isolate(Cut::Both), HOLDER, 3.0, 6.0)
            .held_by(RIVAL, 4.7, 6)
            .led(4.7, 4.8, 4)
    };
    cut_off().held(3.9, 5).led(3.8, 3.9, 3).passes();
    cut_off().held(5.0, 5).breaks(Promise::OneHolder);
    cut_off().led(5.0, 5.1, 3).breaks(Promise::OneHolder);
}

/// Token 50 had the lock and wrote 2, and term 30 had the lead. The ensemble is then down from 3 s to 8 s.
fn before_an_outage(kind: Kind, target: Member) -> Script {
    let script = Script::good().held(2.0, 50).wrote(2.1, 50, (1, 5), Landed::Yes).led(2.0, 2.1, 30);
    script.fault(kind, target, 3.0, 8.0)
}

fn restored() -> Script {
    before_an_outage(Kind::Restore, ENSEMBLE)
}

#[test]
fn tokens_and_the_counter_go_back_only_across_a_restore() {
    let steps_back: [fn(Script) -> Script; 5] = [
        |script| script.held(9.0, 6),
        |script| script.held_by(RIVAL, 9.0, 50),
        |script| script.led(9.0, 9.1, 4),
        |script| script.led(7.0, 9.1, 4),
        |script| script.wrote(9.0, 6, (1, 5), Landed::Yes),
    ];
    for step_back in steps_back {
        step_back(restored()).passes();
        step_back(before_an_outage(Kind::Kill, NODE)).breaks(Promise::OneHolder);
    }
    restored().held(4.0, 6).breaks(Promise::OneHolder);
    restored().held(9.0, 7).held(9.1, 6).breaks(Promise::OneHolder);
}

#[test]
fn a_holder_that_outlasts_a_restore_fails() {
    for token in [6, 50, 60] {
        let succeeded = || restored().held_by(RIVAL, 9.0, token).held_by(RIVAL, 9.2, token);
        succeeded().held(5.0, 50).passes();
        succeeded().add(9.1, HOLDER, Event::Held { token: 50, asked: 2.5 }).passes();
        succeeded().held(9.1, 50).breaks(Promise::OneHolder);
    }
    restored().led(9.0, 9.1, 4).led(9.2, 9.3, 30).led(9.4, 9.5, 4).breaks(Promise::OneHolder);
}

#[test]
fn a_write_that_gets_past_the_fence_after_a_restore_fails() {
    let spanning = || restored().wrote_slowly([2.9, 9.0], 50, (2, 50), Landed::Perhaps);
    spanning().wrote(9.5, 60, (1, 5), Landed::Yes).passes();
    spanning().wrote(9.5, 60, (3, 50), Landed::Yes).breaks(Promise::OneHolder);
    let twice = restored().wrote(9.0, 6, (1, 5), Landed::Yes).wrote(9.1, 7, (1, 5), Landed::Yes);
    twice.breaks(Promise::OneHolder);
}

#[test]
fn a_cluster_that_does_not_settle_after_a_restore_fails() {
    let settles_as = |spoil: fn(&mut Snapshot)| restored().snapshot(21.0, spoil);
    settles_as(|_| {}).passes();
    settles_as(|snapshot| snapshot.loads[0].published.push(10)).breaks(Promise::TrueCounters);
    settles_as(|snapshot| snapshot.loads[4].published.clear()).breaks(Promise::TrueCounters);
    let no_leader = |snapshot: &mut Snapshot| {
        snapshot.loads[4].connections = 0;
        snapshot.loads[4].published = Vec::new();
    };
    settles_as(no_leader).breaks(Promise::OneHolder);
    settles_as(|snapshot| snapshot.increments = Some(0)).breaks(Promise::Progress);
    settles_as(|snapshot| snapshot.ephemerals += 1).breaks(Promise::NoGrowth);
}

#[test]
fn a_program_that_is_miscounted_or_left_idle_fails() {
    let with = |connections, published| {
        Script::good()
            .snapshot(21.0, |it| it.loads[7] = Load { server: OBSERVED, connections, published })
    };
    with(2, vec![2]).passes();
    with(2, vec![3]).breaks(Promise::TrueCounters);
    with(0, vec![0]).breaks(Promise::Even);
}

#[test]
fn cutting_a_call_that_a_program_has_begun_fails() {
    let reset = || Outcome::MayHaveRun("reset".into());
    for program in [OBSERVED, FORWARDED] {
        let stopping = || Script::good().fault(Kind::Stop, program, 2.0, 8.0);
        let finished = || stopping().plain_call(Some(program), [1.9, 7.9], Outcome::Answered);
        finished().passes();
        finished().plain_call(None, [7.9, 8.0], reset()).passes();
        finished().plain_call(Some(program), [1.9, 5.0], reset()).breaks(Promise::GracefulStop);
        stopping().plain_call(Some(program), [1.9, 2.1], reset()).breaks(Promise::GracefulStop);
        Script::good().plain_call(Some(program), [1.0, 1.1], reset()).breaks(Promise::GracefulStop);
    }
}

#[test]
fn a_stop_that_finds_no_call_keeps_no_promise() {
    let answered = |program, times| {
        let stopping = Script::good().fault(Kind::Stop, OBSERVED, 2.0, 8.0);
        stopping.plain_call(Some(program), times, Outcome::Answered)
    };
    answered(OBSERVED, [1.8, 2.1]).breaks(Promise::Progress);
    answered(OBSERVED, [9.0, 9.2]).breaks(Promise::Progress);
    answered(FORWARDED, [1.9, 7.9]).breaks(Promise::Progress);
}

#[test]
fn an_upgrade_or_a_reload_must_meet_a_stream_and_neither_break_nor_corrupt_any() {
    for kind in [Kind::Upgrade, Kind::Reload] {
        let begun = || Script::good().http2_call(1.0).fault(kind, AGENT, 2.0, 3.0);
        let survived = || begun().http2_call(4.0);
        survived().passes();
        begun().breaks(Promise::Progress);
        for event in [Event::StreamBroke("reset".into()), Event::Corrupted("a bad sum".into())] {
            survived().add(2.5, HTTP2_CLIENT, event).breaks(Promise::IntactStreams);
        }
    }
}

#[test]
fn a_drain_must_move_a_stream_of_its_program() {
    let drained = |program| Script::good().http2_call(1.0).fault(Kind::Drain, program, 2.0, 4.0);
    let moved =
        |script: Script, at| script.add(at, HTTP2_CLIENT, Event::StreamMoved { stream: STREAM });
    moved(drained(HTTP2_PROGRAM), 3.0).passes();
    moved(drained(HTTP2_PROGRAM), 9.0).breaks(Promise::Progress);
    moved(drained(Member(Role::Http2Program, 1)), 3.0).breaks(Promise::Progress);
}

#[test]
fn an_uneven_pair_of_http2_programs_fails() {
    let with = |counts: [usize; 4]| {
        let load = |(server, count)| Load { server, connections: count, published: vec![count] };
        let loads = Role::Http2Program.members().zip(counts).map(load);
        Script::good().snapshot(21.0, |snapshot| snapshot.loads.extend(loads))
    };
    with([4, 6, 5, 5]).passes();
    with([5, 5, 3, 7]).breaks(Promise::Even);
}
