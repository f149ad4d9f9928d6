//! A good history passes, and each way to spoil it breaks the promise that it should.

use super::*;
use crate::cast::{Member, Role};
use crate::census::{Census, Footprint, Load};
use crate::history::{Counter, Landed, Outcome, RequestId};
use crate::schedule::{Fault, Harm, Way};

const CLIENT: Member = Member(Role::Client, 0);
const HA_CLIENT: Member = Member(Role::HaClient, 0);
const SERVER: Member = Member(Role::Server, 1);
const LEADER: Member = Member(Role::HaServer, 0);
const HOLDER: Member = Member(Role::Holder, 0);
const NODE: Member = Member(Role::Node, 0);
const SESSION: u64 = 7;

struct Script(Vec<Entry>);

impl Script {
    /// A little of everything in the first second, and a census at either end.
    fn good() -> Self {
        Self(Vec::new())
            .census(0.0, |_| {})
            .add(0.1, CLIENT, Event::Opened { session: SESSION, waited: 0.1 })
            .call(0.2, false, 1, [Outcome::Answered])
            .held(0.3, 5)
            .wrote(0.4, 5, (0, 0), Landed::Yes)
            .led(0.5, 0.6, 3)
            .census(20.0, |_| {})
    }

    fn add(mut self, at: Seconds, by: impl Into<Option<Member>>, event: Event) -> Self {
        self.0.push(Entry { at, by: by.into(), event });
        self
    }

    fn fault(self, harm: Harm, victim: Member, from: Seconds, until: Seconds) -> Self {
        let fault = Fault { harm, victim };
        self.add(from, None, Event::Struck(fault)).add(until, None, Event::Healed(fault))
    }

    fn census(self, at: Seconds, spoil: impl FnOnce(&mut Census)) -> Self {
        let load = |server, count| Load { server, connections: count, published: vec![count] };
        let mut loads = Vec::from_iter(Role::Server.members().map(|server| load(server, 10)));
        let standby = Load { published: Vec::new(), ..load(Member(Role::HaServer, 1), 0) };
        loads.extend([load(LEADER, 4), standby]);
        let footprints = vec![Footprint { actor: CLIENT, resident_kib: 9000, descriptors: 30 }];
        let mut census =
            Census { after: 1.0, loads, footprints, ephemerals: 10, persistents: 15, watches: 20 };
        spoil(&mut census);
        self.add(at, None, Event::Census(census))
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
        self.add(at, HOLDER, Event::Held { token, asked: at })
    }

    fn wrote(self, at: Seconds, token: u64, read: (u64, u64), landed: Landed) -> Self {
        let read = Counter { value: read.0, token: read.1 };
        self.add(at, HOLDER, Event::Wrote { token, read, landed })
    }

    fn led(self, sent: Seconds, ran: Seconds, term: u64) -> Self {
        let request = RequestId(0, self.0.len() as u64);
        self.add(sent, HA_CLIENT, Event::Sent { request, idempotent: false })
            .add(ran, LEADER, Event::Ran { request, term: Some(term) })
            .add(ran, HA_CLIENT, Event::Ended { request, outcome: Outcome::Answered })
    }

    fn broken(mut self) -> Vec<Promise> {
        self.0.sort_by(|a, b| a.at.total_cmp(&b.at));
        let mut promises = Vec::from_iter(check(&self.0).iter().map(|breach| breach.promise));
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
    Script::good().fault(Harm::Kill, SERVER, 1.0, 8.0).lost(1.1)
}

#[test]
fn doing_nothing_keeps_no_promise() {
    Script::good().passes();
    Script(Vec::new()).breaks(Promise::Progress);
    Script::good().add(1.0, SERVER, Event::Crashed("a panic".into())).breaks(Promise::Progress);
    Script::good().census(60.0, |_| {}).breaks(Promise::Progress);
    let mut never_locked = Script::good();
    never_locked.0.retain(|entry| entry.by != Some(HOLDER));
    never_locked.breaks(Promise::Progress);
}

#[test]
fn an_uneven_census_fails() {
    let with = |counts: [usize; 4]| {
        Script::good().census(21.0, |census| {
            for (load, count) in census.loads.iter_mut().zip(counts) {
                (load.connections, load.published) = (count, vec![count]);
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
        let spoil = |census: &mut Census| census.loads[2].published = published;
        Script::good().census(21.0, spoil).breaks(Promise::TrueCounters);
    }
    let two_leaders = |census: &mut Census| census.loads[5].published = vec![0];
    Script::good().census(21.0, two_leaders).breaks(Promise::OneHolder);
}

#[test]
fn growth_fails() {
    let leaks: [fn(&mut Census); 5] = [
        |census| census.footprints[0].resident_kib += 4000,
        |census| census.footprints[0].descriptors += 20,
        |census| census.ephemerals += 1,
        |census| census.persistents += 2,
        |census| census.watches += 20,
    ];
    for leak in leaks {
        Script::good().census(21.0, leak).breaks(Promise::NoGrowth);
    }
}

#[test]
fn harm_from_zookeeper_fails() {
    let outage = || Script::good().fault(Harm::Kill, NODE, 0.5, 8.0);
    outage().answered(2.0).passes();
    outage().lost(2.0).breaks(Promise::ZooKeeperOffThePath);
    outage().answered(4.0).breaks(Promise::ZooKeeperOffThePath);
    let unopened = Event::Unopened("no servers".into());
    outage().add(2.0, CLIENT, unopened).breaks(Promise::ZooKeeperOffThePath);
    let slow = Event::Opened { session: 8, waited: 5.0 };
    outage().add(8.0, CLIENT, slow).breaks(Promise::ZooKeeperOffThePath);
    let isolated = Script::good().fault(Harm::Isolate(Way::Both), SERVER, 1.0, 8.0);
    isolated.lost(6.0).breaks(Promise::ZooKeeperOffThePath);
}

#[test]
fn a_failover_as_slow_as_zookeeper_fails() {
    with_a_killed_server().answered(1.5).passes();
    with_a_killed_server().answered(4.0).breaks(Promise::FailoverDoesNotWait);
    let with_two = || with_a_killed_server().fault(Harm::Freeze, Member(Role::Server, 2), 1.0, 8.0);
    with_two().answered(3.5).passes();
    with_two().answered(4.2).breaks(Promise::FailoverDoesNotWait);
    with_a_killed_server().fault(Harm::Freeze, CLIENT, 1.0, 3.9).answered(4.0).passes();
}

#[test]
fn a_lost_doubled_or_misreported_request_fails() {
    use Outcome::{Answered, DidNotRun, Garbled};
    with_a_killed_server().call(1.0, false, 1, may_have_run()).passes();
    with_a_killed_server().call(1.0, true, 2, [Answered]).passes();
    Script::good().call(1.0, false, 1, []).fault(Harm::Kill, CLIENT, 1.1, 2.0).passes();
    for spoiled in [
        with_a_killed_server().call(1.0, false, 1, []),
        with_a_killed_server().call(1.0, false, 1, [Answered, Answered]),
        with_a_killed_server().call(1.0, false, 2, [Answered]),
        with_a_killed_server().call(1.0, false, 0, [Answered]),
        with_a_killed_server().call(1.0, false, 1, [Garbled]),
        with_a_killed_server().call(1.0, false, 1, [DidNotRun("no server".into())]),
        with_a_killed_server().call(1.0, true, 1, may_have_run()),
        Script::good().fault(Harm::Stop, SERVER, 0.9, 2.0).call(1.0, false, 1, may_have_run()),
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
