//! Drawing episodes of faults from a seed.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;

use super::{Cue, Fault, Harm, SessionLimits, Way};
use crate::cast::{Member, PROGRAM_DRAIN, Role, SESSION_TIMEOUT};

const ENSEMBLE: Member = Member(Role::Ensemble, 0);

/// Whom faults strike, and in which themes.
#[derive(Clone, Copy)]
pub struct Victims {
    /// Each as often as it is to be drawn.
    roles: &'static [Role],
    /// The size of the ensemble.
    nodes: usize,
    /// Each as often as it is to come in a round.
    themes: &'static [Theme],
}

impl Victims {
    pub const ALL: Self = {
        use Role::{Client, HaClient, HaServer, Holder, Listener, Node, Server, Sidecar};
        use SessionLimits::{Higher, Lower};
        use Theme::{LoseQuorum, Medley, Reconfigure, Restore, RollNodes, RollServers};
        let roles = &[
            Server, Server, Server, Client, Holder, Holder, HaServer, HaServer, HaClient, Node,
            Sidecar, Listener,
        ];
        // In an order that puts the themes which the simulation lacks first under CI's seed.
        let themes = &[
            LoseQuorum,
            Restore,
            Reconfigure(Lower),
            Reconfigure(Higher),
            Medley,
            RollServers,
            Medley,
            RollNodes,
        ];
        Self { roles, nodes: Node.count(), themes }
    };

    /// Servers, clients and a ZooKeeper of one node, which keeps its settings and its data.
    pub const SESSIONS: Self = {
        use Theme::{LoseQuorum, Medley, RollNodes, RollServers};
        let themes = &[Medley, Medley, RollServers, RollNodes, LoseQuorum];
        Self { roles: &[Role::Server, Role::Server, Role::Client, Role::Node], nodes: 1, themes }
    };

    fn count(self, role: Role) -> usize {
        if role == Role::Node { self.nodes } else { role.count() }
    }
}

/// One episode, or a few that belong together.
#[derive(Clone, Copy)]
enum Theme {
    Medley,
    /// Programs too, where there are any.
    RollServers,
    RollNodes,
    LoseQuorum,
    /// The ensemble gets these limits, and then the usual ones again.
    Reconfigure(SessionLimits),
    Restore,
}

/// Episodes without end, each of overlapping faults. They come in rounds, each of which has every theme.
pub fn episodes(seed: u64, victims: Victims) -> impl Iterator<Item = Vec<Cue>> {
    let mut draw = Draw { victims, rng: Rng::with_seed(seed) };
    let round = move || {
        let mut themes = victims.themes.to_vec();
        draw.rng.shuffle(&mut themes);
        Vec::from_iter(themes.into_iter().flat_map(|theme| draw.episodes(theme)))
    };
    std::iter::repeat_with(round).flatten()
}

struct Draw {
    victims: Victims,
    rng: Rng,
}

impl Draw {
    fn episodes(&mut self, theme: Theme) -> Vec<Vec<Cue>> {
        match theme {
            Theme::Medley => vec![self.overlap(Vec::new(), 2..=5)],
            Theme::RollServers => vec![self.roll_servers()],
            Theme::RollNodes => {
                let roll =
                    self.nodes().zip(0..).map(|(it, turn)| cue(Harm::Kill, it, turn * 2500, 300));
                vec![self.overlap(roll.collect(), 0..=2)]
            }
            Theme::LoseQuorum => vec![self.lose_quorum()],
            Theme::Reconfigure(limits) => {
                let usual = SessionLimits::Usual;
                // In a rolling restart no client is away for long, so each learns its timeout from a mere reconnect.
                let mut episodes = vec![
                    self.reconfigure(limits, 1000),
                    self.cut_off(limits),
                    self.reconfigure(usual, 0),
                ];
                // It is after a fall in the timeout that a lease can outlast its session.
                episodes.extend((usual.granted() < limits.granted()).then(|| self.cut_off(usual)));
                episodes
            }
            Theme::Restore => vec![self.back_up(), self.restore()],
        }
    }

    fn nodes(&self) -> impl Iterator<Item = Member> + use<> {
        Role::Node.members().take(self.victims.nodes)
    }

    fn roll_servers(&mut self) -> Vec<Cue> {
        let mortals = |role: Role| role.members().filter(|member| member.is_mortal());
        let roll = mortals(Role::Server).zip(0..);
        let mut cues =
            Vec::from_iter(roll.map(|(it, turn)| cue(Harm::Stop, it, turn * 2000, 1000)));
        if self.victims.roles.contains(&Role::Sidecar) {
            // At the start, when the census has just found connections on each.
            cues.extend(
                mortals(Role::Program).map(|it| cue(Harm::Stop, it, 0, millis(PROGRAM_DRAIN))),
            );
        }
        self.overlap(cues, 0..=2)
    }

    fn lose_quorum(&mut self) -> Vec<Cue> {
        let majority = self.majority();
        let lose = |node| cue(self.harm(node), node, 0, self.rng.u64(5000..8000));
        let cues = majority.into_iter().map(lose).collect();
        self.overlap(cues, 1..=3)
    }

    /// All the nodes, or all but one.
    fn majority(&mut self) -> Vec<Member> {
        let spared = self.rng.usize(..=self.victims.nodes);
        self.nodes().filter(|node| node.1 != spared).collect()
    }

    /// Restarts the nodes in turn, at least `gap` milliseconds apart, or together if that is 0.
    fn reconfigure(&mut self, limits: SessionLimits, gap: u64) -> Vec<Cue> {
        let restart =
            |(node, turn): (_, u64)| cue(Harm::Reconfigure(limits), node, turn * gap, 100);
        let cues = self.nodes().zip(0..).map(restart).collect();
        self.overlap_sparing_contenders(cues, 0..=1)
    }

    /// Cuts contenders off until their sessions have expired. Nobody knows beforehand who will hold or lead, so it
    /// takes two turns that reach them all. Each turn spares a successor.
    fn cut_off(&mut self, limits: SessionLimits) -> Vec<Cue> {
        let first = self.rng.usize(..6);
        let length = millis(limits.granted()) + 1000;
        let mut cues = Vec::new();
        for (turn, from) in [(first, 0), (first + 1, length + 500)] {
            let member = |role: Role| Member(role, turn % role.count());
            let holders = Role::Holder.members().filter(|it| *it != member(Role::Holder));
            for victim in holders.chain([member(Role::HaServer)]) {
                // ZooKeeper would go on hearing from one that lost only the replies.
                let way = self.pick(&[Way::Both, Way::Requests, Way::Reset]);
                cues.push(cue(Harm::Isolate(way), victim, from, length));
            }
        }
        self.overlap(cues, 1..=3)
    }

    /// Makes a copy, and then lets it grow old. An outage ends every lease and no session, so the leader resigns
    /// and stands again on the session that it has in the copy, as the holders do all the time. The outage also
    /// starts an epoch that the restored ensemble will start again, so that tokens repeat.
    fn back_up(&mut self) -> Vec<Cue> {
        let outage = millis(SESSION_TIMEOUT * 3 / 4);
        let mut cues = vec![cue(Harm::BackUp, ENSEMBLE, 0, 0)];
        cues.extend(self.majority().into_iter().map(|node| cue(Harm::Kill, node, 100, outage)));
        self.overlap_sparing_contenders(cues, 1..=2)
    }

    /// Keeps the ensemble down for a session timeout, as an operator must, so that no lease is left.
    fn restore(&mut self) -> Vec<Cue> {
        let outage = millis(SESSION_TIMEOUT) + self.rng.u64(200..1500);
        self.overlap_sparing_contenders(vec![cue(Harm::Restore, ENSEMBLE, 0, outage)], 0..=2)
    }

    /// Adds a number of faults at random.
    fn overlap(&mut self, cues: Vec<Cue>, more: RangeInclusive<usize>) -> Vec<Cue> {
        self.overlap_among(self.victims.roles, cues, more)
    }

    /// The same, with no more harm to the nodes, or to the ZooKeeper sessions of those that hold or lead.
    fn overlap_sparing_contenders(
        &mut self,
        cues: Vec<Cue>,
        more: RangeInclusive<usize>,
    ) -> Vec<Cue> {
        let mut roles = self.victims.roles.to_vec();
        roles.retain(|role| !matches!(role, Role::Node | Role::Holder | Role::HaServer));
        self.overlap_among(&roles, cues, more)
    }

    fn overlap_among(
        &mut self,
        roles: &[Role],
        mut cues: Vec<Cue>,
        more: RangeInclusive<usize>,
    ) -> Vec<Cue> {
        let wanted = cues.len() + self.rng.usize(more);
        while cues.len() < wanted {
            let role = self.pick(roles);
            let victim = Member(role, self.rng.usize(..self.victims.count(role)));
            // Under a heartbeat's limit, between that and the session timeout, or over both.
            let (shortest, longest) =
                self.pick(&[(100, 1000), (1000, 4000), (4500, 7000), (4500, 7000)]);
            if has_room(&cues, victim) {
                let harm = self.harm(victim);
                cues.push(cue(harm, victim, self.rng.u64(..2500), self.rng.u64(shortest..longest)));
            }
        }
        cues
    }

    fn harm(&mut self, victim: Member) -> Harm {
        let way = self.pick(&[Way::Both, Way::Requests, Way::Replies, Way::Reset]);
        // Any other harm to a relay is a reason for its calls to be cut.
        if matches!(victim.0, Role::Sidecar | Role::Listener) {
            return Harm::Isolate(way);
        }
        let serves = matches!(victim.0, Role::Server | Role::HaServer);
        let mut harms = vec![Harm::Freeze, Harm::Isolate(way)];
        harms.extend(serves.then_some(Harm::Sever(way)));
        if victim.is_mortal() {
            harms.push(Harm::Kill);
            harms.extend(serves.then_some(Harm::Stop));
        }
        self.pick(&harms)
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }
}

/// With times in milliseconds.
fn cue(harm: Harm, victim: Member, from: u64, length: u64) -> Cue {
    let (from, until) = (Duration::from_millis(from), Duration::from_millis(from + length));
    Cue { fault: Fault { harm, victim }, from, until }
}

fn millis(time: Duration) -> u64 {
    time.as_millis() as u64
}

/// Nobody gets a second fault at random, and a session always has a server to go to.
fn has_room(cues: &[Cue], victim: Member) -> bool {
    let servers = cues.iter().filter(|cue| cue.fault.victim.0 == Role::Server).count();
    cues.iter().all(|cue| cue.fault.victim != victim) && (victim.0 != Role::Server || servers < 2)
}
