//! Drawing phases of faults from a seed.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;

use super::{Cut, Fault, Kind, SessionLimits, TimedFault};
use crate::members::{Member, PROGRAM_DRAIN, Role, SESSION_TIMEOUT};

const ENSEMBLE: Member = Member(Role::Ensemble, 0);

/// Which processes get faults, and in which scenarios.
#[derive(Clone, Copy)]
pub struct Targets {
    /// The targets of random faults. A role that is listed twice is drawn twice as often.
    roles: &'static [Role],
    /// The size of the ensemble.
    nodes: usize,
    /// The scenarios of one round.
    scenarios: &'static [Scenario],
}

impl Targets {
    pub const ALL: Self = {
        use Role::{Client, HaClient, HaServer, Holder, Listener, Node, Server, Sidecar};
        use Scenario::{LoseQuorum, Mixed, Reconfigure, Restore, RollNodes, RollServers};
        use SessionLimits::{Higher, Lower};
        let roles = &[
            Server, Server, Server, Client, Holder, Holder, HaServer, HaServer, HaClient, Node,
            Sidecar, Listener,
        ];
        // With this order, CI's seed begins with the scenarios that the simulation lacks.
        let scenarios = &[
            LoseQuorum,
            Restore,
            Reconfigure(Lower),
            Reconfigure(Higher),
            Mixed,
            RollServers,
            Mixed,
            RollNodes,
        ];
        Self { roles, nodes: Node.count(), scenarios }
    };

    /// Servers, clients and a ZooKeeper of one node, which keeps its settings and its data.
    pub const SESSIONS: Self = {
        use Scenario::{LoseQuorum, Mixed, RollNodes, RollServers};
        let scenarios = &[Mixed, Mixed, RollServers, RollNodes, LoseQuorum];
        Self { roles: &[Role::Server, Role::Server, Role::Client, Role::Node], nodes: 1, scenarios }
    };

    fn count(self, role: Role) -> usize {
        if role == Role::Node { self.nodes } else { role.count() }
    }
}

/// One phase, or a few that belong together.
#[derive(Clone, Copy)]
enum Scenario {
    Mixed,
    /// Also stops the programs and deploys the agents, in a run that has them.
    RollServers,
    RollNodes,
    LoseQuorum,
    /// The ensemble gets these limits, and then the usual ones again.
    Reconfigure(SessionLimits),
    Restore,
}

/// Phases without end, each of overlapping faults. They come in rounds, each of which has every scenario.
pub fn phases(seed: u64, targets: Targets) -> impl Iterator<Item = Vec<TimedFault>> {
    let mut draw = Draw { targets, rng: Rng::with_seed(seed) };
    let round = move || {
        let mut scenarios = targets.scenarios.to_vec();
        draw.rng.shuffle(&mut scenarios);
        Vec::from_iter(scenarios.into_iter().flat_map(|scenario| draw.phases(scenario)))
    };
    std::iter::repeat_with(round).flatten()
}

struct Draw {
    targets: Targets,
    rng: Rng,
}

impl Draw {
    fn phases(&mut self, scenario: Scenario) -> Vec<Vec<TimedFault>> {
        match scenario {
            Scenario::Mixed => vec![self.overlap(Vec::new(), 2..=5)],
            Scenario::RollServers => vec![self.roll_servers()],
            Scenario::RollNodes => {
                let roll =
                    self.nodes().zip(0..).map(|(it, turn)| timed(Kind::Kill, it, turn * 2500, 300));
                vec![self.overlap(roll.collect(), 0..=2)]
            }
            Scenario::LoseQuorum => vec![self.lose_quorum()],
            Scenario::Reconfigure(limits) => {
                let usual = SessionLimits::Usual;
                // In a rolling restart no client is away for long, so each learns its timeout from a mere reconnect.
                let mut phases = vec![
                    self.reconfigure(limits, 1000),
                    self.cut_off(limits),
                    self.reconfigure(usual, 0),
                ];
                // It is after a fall in the timeout that a lease can outlast its session.
                phases.extend((usual.granted() < limits.granted()).then(|| self.cut_off(usual)));
                phases
            }
            Scenario::Restore => vec![self.back_up(), self.restore()],
        }
    }

    fn nodes(&self) -> impl Iterator<Item = Member> + use<> {
        Role::Node.members().take(self.targets.nodes)
    }

    fn roll_servers(&mut self) -> Vec<TimedFault> {
        let stoppable = |role: Role| role.members().filter(|member| member.may_be_ended());
        let roll = stoppable(Role::Server).zip(0..);
        let mut faults =
            Vec::from_iter(roll.map(|(it, turn)| timed(Kind::Stop, it, turn * 2000, 1000)));
        if !self.targets.roles.contains(&Role::Sidecar) {
            return self.overlap(faults, 0..=2);
        }
        // The programs stop at once, because the last snapshot has just found connections on each.
        faults.extend(
            stoppable(Role::Program).map(|it| timed(Kind::Stop, it, 0, millis(PROGRAM_DRAIN))),
        );
        faults.extend(self.deploy_agents());
        // Upgrades and drains need ZooKeeper.
        let mut roles = self.targets.roles.to_vec();
        roles.retain(|role| *role != Role::Node);
        self.overlap_among(&roles, faults, 0..=2)
    }

    /// Upgrades and reloads each agent, in either order. One comes while a drain moves the streams off a program of
    /// each HTTP/2 service, and the other while they are moved back.
    fn deploy_agents(&mut self) -> Vec<TimedFault> {
        const DRAIN: u64 = 2500;
        let drained = [self.rng.usize(0..2), self.rng.usize(2..4)];
        let drain = |index| timed(Kind::Drain, Member(Role::Http2Program, index), 0, DRAIN);
        let mut faults = Vec::from(drained.map(drain));
        for agent in Role::Agent.members() {
            let mut kinds = [Kind::Upgrade, Kind::Reload];
            self.rng.shuffle(&mut kinds);
            faults.push(timed(kinds[0], agent, self.rng.u64(..1000), 1000));
            faults.push(timed(kinds[1], agent, DRAIN + self.rng.u64(500..2500), 1000));
        }
        faults
    }

    fn lose_quorum(&mut self) -> Vec<TimedFault> {
        let majority = self.majority();
        let lose = |node| timed(self.kind(node), node, 0, self.rng.u64(5000..8000));
        let faults = majority.into_iter().map(lose).collect();
        self.overlap(faults, 1..=3)
    }

    /// All the nodes, or all but one.
    fn majority(&mut self) -> Vec<Member> {
        let spared = self.rng.usize(..=self.targets.nodes);
        self.nodes().filter(|node| node.1 != spared).collect()
    }

    /// Restarts the nodes in turn, at least `gap` milliseconds apart, or together if that is 0.
    fn reconfigure(&mut self, limits: SessionLimits, gap: u64) -> Vec<TimedFault> {
        let restart =
            |(node, turn): (_, u64)| timed(Kind::Reconfigure(limits), node, turn * gap, 100);
        let faults = self.nodes().zip(0..).map(restart).collect();
        self.overlap_sparing_contenders(faults, 0..=1)
    }

    /// Cuts contenders off until their sessions have expired. Nobody knows beforehand who will hold or lead, so it
    /// takes two turns that reach them all. Each turn spares a successor.
    fn cut_off(&mut self, limits: SessionLimits) -> Vec<TimedFault> {
        let first = self.rng.usize(..6);
        let length = millis(limits.granted()) + 1000;
        let mut faults = Vec::new();
        for (turn, from) in [(first, 0), (first + 1, length + 500)] {
            let member = |role: Role| Member(role, turn % role.count());
            let holders = Role::Holder.members().filter(|it| *it != member(Role::Holder));
            for target in holders.chain([member(Role::HaServer)]) {
                // ZooKeeper would go on hearing from one that lost only the replies.
                let cut = self.pick(&[Cut::Both, Cut::Requests, Cut::Reset]);
                faults.push(timed(Kind::Isolate(cut), target, from, length));
            }
        }
        self.overlap(faults, 1..=3)
    }

    /// Makes a copy, and then lets it grow old. An outage ends every lease and no session, so the leader resigns
    /// and stands again on the session that it has in the copy, as the holders do all the time. The outage also
    /// starts an epoch that the restored ensemble will start again, so that tokens repeat.
    fn back_up(&mut self) -> Vec<TimedFault> {
        let outage = millis(SESSION_TIMEOUT * 3 / 4);
        let mut faults = vec![timed(Kind::BackUp, ENSEMBLE, 0, 0)];
        faults.extend(self.majority().into_iter().map(|node| timed(Kind::Kill, node, 100, outage)));
        self.overlap_sparing_contenders(faults, 1..=2)
    }

    /// Keeps the ensemble down for a session timeout, as an operator must, so that no lease is left.
    fn restore(&mut self) -> Vec<TimedFault> {
        let outage = millis(SESSION_TIMEOUT) + self.rng.u64(200..1500);
        self.overlap_sparing_contenders(vec![timed(Kind::Restore, ENSEMBLE, 0, outage)], 0..=2)
    }

    /// Adds a number of faults at random.
    fn overlap(&mut self, faults: Vec<TimedFault>, more: RangeInclusive<usize>) -> Vec<TimedFault> {
        self.overlap_among(self.targets.roles, faults, more)
    }

    /// Like [`Self::overlap`], but adds no fault to a node, or to a process that may hold the lock or the lead.
    fn overlap_sparing_contenders(
        &mut self,
        faults: Vec<TimedFault>,
        more: RangeInclusive<usize>,
    ) -> Vec<TimedFault> {
        let mut roles = self.targets.roles.to_vec();
        roles.retain(|role| !matches!(role, Role::Node | Role::Holder | Role::HaServer));
        self.overlap_among(&roles, faults, more)
    }

    fn overlap_among(
        &mut self,
        roles: &[Role],
        mut faults: Vec<TimedFault>,
        more: RangeInclusive<usize>,
    ) -> Vec<TimedFault> {
        let wanted = faults.len() + self.rng.usize(more);
        while faults.len() < wanted {
            let role = self.pick(roles);
            let target = Member(role, self.rng.usize(..self.targets.count(role)));
            // A fault is shorter than the heartbeat's limit, or between that and the session timeout, or longer than
            // both.
            let (shortest, longest) =
                self.pick(&[(100, 1000), (1000, 4000), (4500, 7000), (4500, 7000)]);
            if has_room(&faults, target) {
                let kind = self.kind(target);
                faults.push(timed(
                    kind,
                    target,
                    self.rng.u64(..2500),
                    self.rng.u64(shortest..longest),
                ));
            }
        }
        faults
    }

    fn kind(&mut self, target: Member) -> Kind {
        let cut = self.pick(&[Cut::Both, Cut::Requests, Cut::Replies, Cut::Reset]);
        // A relay is only cut off from ZooKeeper, since any other fault would rightly cut its calls.
        if matches!(target.0, Role::Sidecar | Role::Listener) {
            return Kind::Isolate(cut);
        }
        let serves = matches!(target.0, Role::Server | Role::HaServer);
        let mut kinds = vec![Kind::Freeze, Kind::Isolate(cut)];
        kinds.extend(serves.then_some(Kind::Sever(cut)));
        if target.may_be_ended() {
            kinds.push(Kind::Kill);
            kinds.extend(serves.then_some(Kind::Stop));
        }
        self.pick(&kinds)
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }
}

/// A fault that begins after `from` milliseconds, and lasts for `length` milliseconds.
fn timed(kind: Kind, target: Member, from: u64, length: u64) -> TimedFault {
    let until = Duration::from_millis(from + length);
    let from = Duration::from_millis(from);
    TimedFault { fault: Fault { kind, target }, from, until }
}

fn millis(time: Duration) -> u64 {
    time.as_millis() as u64
}

/// Whether `target` may get a random fault. No process gets two in a phase, and two servers always stay well.
fn has_room(faults: &[TimedFault], target: Member) -> bool {
    let servers = faults.iter().filter(|timed| timed.fault.target.0 == Role::Server).count();
    faults.iter().all(|timed| timed.fault.target != target)
        && (target.0 != Role::Server || servers < 2)
}
