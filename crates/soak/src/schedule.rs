//! Which faults come when. A seed always gives the same ones.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::cast::{Member, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub harm: Harm,
    pub victim: Member,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Harm {
    /// SIGKILL, and later a new process.
    Kill,
    /// SIGTERM, and later a new process.
    Stop,
    /// SIGSTOP, and later SIGCONT.
    Freeze,
    /// A partition from the ensemble, or from the rest of it.
    Isolate(Way),
    /// A partition of a server from its clients.
    Sever(Way),
}

/// What a partition does to the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    Both,
    Requests,
    Replies,
    Reset,
}

impl Fault {
    /// Whether it takes a server from its sessions with no notice.
    pub fn strands_sessions(self) -> bool {
        self.victim.0 == Role::Server
            && matches!(self.harm, Harm::Kill | Harm::Freeze | Harm::Sever(_))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.harm, self.victim)
    }
}

/// A fault, with its times from the start of its episode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cue {
    pub fault: Fault,
    pub from: Duration,
    pub until: Duration,
}

/// When each fault of an episode begins (`true`) and ends, in order of time.
pub fn steps(cues: &[Cue]) -> Vec<(Duration, Fault, bool)> {
    let steps = cues.iter().flat_map(|it| [(it.from, it.fault, true), (it.until, it.fault, false)]);
    let mut steps = Vec::from_iter(steps);
    steps.sort_by_key(|(time, ..)| *time);
    steps
}

/// Whom faults strike.
#[derive(Clone, Copy)]
pub struct Victims {
    /// Each as often as it is to be drawn.
    roles: &'static [Role],
    /// The size of the ensemble.
    nodes: usize,
}

impl Victims {
    pub const ALL: Self = {
        use Role::{Client, HaClient, HaServer, Holder, Node, Server};
        let roles =
            &[Server, Server, Server, Client, Holder, Holder, HaServer, HaServer, HaClient, Node];
        Self { roles, nodes: Node.count() }
    };

    /// Servers, clients and a ZooKeeper of one node.
    pub const SESSIONS: Self =
        Self { roles: &[Role::Server, Role::Server, Role::Client, Role::Node], nodes: 1 };

    fn count(self, role: Role) -> usize {
        if role == Role::Node { self.nodes } else { role.count() }
    }
}

#[derive(Clone, Copy)]
enum Theme {
    Medley,
    RollServers,
    RollNodes,
    LoseQuorum,
}

/// Episodes without end. Each has overlapping faults, and any five from the start have every theme.
pub fn episodes(seed: u64, victims: Victims) -> impl Iterator<Item = Vec<Cue>> {
    use Theme::{LoseQuorum, Medley, RollNodes, RollServers};
    let mut rng = Rng::with_seed(seed);
    let deal = move || {
        let mut themes = [Medley, Medley, RollServers, RollNodes, LoseQuorum];
        rng.shuffle(&mut themes);
        themes.map(|theme| episode(theme, victims, &mut rng))
    };
    std::iter::repeat_with(deal).flatten()
}

fn episode(theme: Theme, victims: Victims, rng: &mut Rng) -> Vec<Cue> {
    let cue = |harm, victim, from, length| {
        let (from, until) = (Duration::from_millis(from), Duration::from_millis(from + length));
        Cue { fault: Fault { harm, victim }, from, until }
    };
    let (mut cues, more): (Vec<_>, _) = match theme {
        Theme::Medley => (Vec::new(), rng.usize(2..=5)),
        Theme::RollServers => {
            let servers = Role::Server.members().filter(|server| server.is_mortal());
            let roll = servers.zip(0..).map(|(it, turn)| cue(Harm::Stop, it, turn * 2000, 1000));
            (roll.collect(), rng.usize(..=2))
        }
        Theme::RollNodes => {
            let nodes = Role::Node.members().take(victims.nodes).zip(0..);
            (
                nodes.map(|(it, turn)| cue(Harm::Kill, it, turn * 2500, 300)).collect(),
                rng.usize(..=2),
            )
        }
        Theme::LoseQuorum => {
            let spared = rng.usize(..=victims.nodes);
            let nodes = Role::Node.members().take(victims.nodes).filter(|node| node.1 != spared);
            let lose = nodes.map(|node| cue(harm(node, rng), node, 0, rng.u64(5000..8000)));
            (lose.collect(), rng.usize(1..=3))
        }
    };
    let wanted = cues.len() + more;
    while cues.len() < wanted {
        let role = pick(rng, victims.roles);
        let victim = Member(role, rng.usize(..victims.count(role)));
        // Under a heartbeat's limit, between that and the session timeout, or over both.
        let (shortest, longest) =
            pick(rng, &[(100, 1000), (1000, 4000), (4500, 7000), (4500, 7000)]);
        if has_room(&cues, victim) {
            cues.push(cue(harm(victim, rng), victim, rng.u64(..2500), rng.u64(shortest..longest)));
        }
    }
    cues
}

/// Nobody has two faults in an episode, and a session always has a server to go to.
fn has_room(cues: &[Cue], victim: Member) -> bool {
    let servers = cues.iter().filter(|cue| cue.fault.victim.0 == Role::Server).count();
    cues.iter().all(|cue| cue.fault.victim != victim) && (victim.0 != Role::Server || servers < 2)
}

fn harm(victim: Member, rng: &mut Rng) -> Harm {
    let way = pick(rng, &[Way::Both, Way::Requests, Way::Replies, Way::Reset]);
    let serves = matches!(victim.0, Role::Server | Role::HaServer);
    let mut harms = vec![Harm::Freeze, Harm::Isolate(way)];
    harms.extend(serves.then_some(Harm::Sever(way)));
    if victim.is_mortal() {
        harms.push(Harm::Kill);
        harms.extend(serves.then_some(Harm::Stop));
    }
    pick(rng, &harms)
}

fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_fixes_the_schedule() {
        let first = |seed| Vec::from_iter(episodes(seed, Victims::ALL).take(20));
        assert_eq!(first(7), first(7));
        assert_ne!(first(7), first(8));
    }

    #[test]
    fn half_the_servers_are_always_spared() {
        for cues in
            episodes(1, Victims::ALL).take(1000).chain(episodes(1, Victims::SESSIONS).take(1000))
        {
            for now in cues.iter().map(|cue| cue.from) {
                let struck = cues.iter().filter(|cue| (cue.from..cue.until).contains(&now));
                assert!(struck.filter(|cue| cue.fault.victim.0 == Role::Server).count() <= 2);
            }
        }
    }
}
