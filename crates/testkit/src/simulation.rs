//! A fleet on a made-up clock, in which every decision is the real `balance` code's.
//!
//! Clients all see the same records, half a second to a second late, and know nothing else: the worst
//! case for herding. A crashed server stays listed for a session timeout. A moving session counts on
//! both its servers for a tick.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use fastrand::Rng;
use zklb_balance::{Answers, Count, Listing, Member, Pick, Plan, Rebalancer, Roster, Round};

const TICKS_PER_SECOND: u32 = 10;
const TICK: Duration = Duration::from_millis(1000 / TICKS_PER_SECOND as u64);
const LAG_TICKS: usize = 10;
const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const TOLERANCE: f64 = 0.01;
const OFFERS_PER_TICK: u32 = 100 / TICKS_PER_SECOND;
/// Each second, one in this many sessions closes, and another opens.
const CHURN: u32 = 2000;

struct Server {
    count: Count,
    died: Option<Instant>,
    rebalancer: Rebalancer,
    review_at: Instant,
    plan: Option<Plan>,
    answers: Answers,
    /// Sessions that have a seat elsewhere, and leave at the next tick.
    leaving: u32,
}

/// What happened in a stretch of time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// When most minus fewest first was at most 1% of the mean or 2, if it ever was.
    pub level_after: Option<Duration>,
    /// Most minus fewest at the end.
    pub spread: u32,
    /// The sessions that were over the mean at the start: the fewest moves that make all equal.
    pub excess: u32,
    /// The sessions that had no server at the start.
    pub homeless: u32,
    /// Moves in all.
    pub moves: u32,
    /// Moves in the last third of the time.
    pub late_moves: u32,
    /// The most sessions that one server both gave up and took: the size of any oscillation.
    pub swing: u32,
    /// Records that servers read.
    pub reads: u64,
}

/// The servers, and the sessions that look for one.
pub struct Fleet {
    servers: Vec<Server>,
    /// The records at each recent tick, the oldest first.
    records: VecDeque<Vec<Member>>,
    sessions: u32,
    homeless: u32,
    now: Instant,
    rng: Rng,
}

impl Fleet {
    /// Empty `servers`, at which `sessions` arrive within ten seconds.
    pub fn new(servers: usize, sessions: u32, seed: u64) -> Self {
        let (now, rng, records) = (Instant::now(), Rng::with_seed(seed), VecDeque::new());
        let mut fleet =
            Self { servers: Vec::new(), records, sessions, homeless: sessions, now, rng };
        fleet.join(servers);
        fleet
    }

    /// Adds `count` empty servers.
    pub fn join(&mut self, count: usize) {
        let new = || Server {
            count: Count::default(),
            died: None,
            rebalancer: Rebalancer::default(),
            review_at: self.now + Duration::from_millis(self.rng.u64(..1000)),
            plan: None,
            answers: Answers::default(),
            leaving: 0,
        };
        self.servers.extend(std::iter::repeat_with(new).take(count));
    }

    /// Kills the `count` oldest servers.
    pub fn crash(&mut self, count: usize) {
        for server in self.servers.iter_mut().filter(|server| server.died.is_none()).take(count) {
            server.died = Some(self.now);
            self.homeless += server.count.connections - mem::take(&mut server.leaving);
        }
    }

    /// Lets `seconds` pass.
    pub fn run(&mut self, seconds: u32) -> Report {
        let mean = self.sessions / self.counts().count() as u32;
        let mut report = Report {
            excess: self.counts().map(|n| n.saturating_sub(mean)).sum(),
            homeless: self.homeless,
            ..Report::default()
        };
        let (mut gave, mut took) = (vec![0_u32; self.servers.len()], vec![0; self.servers.len()]);
        let ticks = seconds * TICKS_PER_SECOND;
        for tick in 1..=ticks {
            for (from, to) in self.tick(&mut report.reads) {
                report.moves += 1;
                report.late_moves += u32::from(tick > ticks / 3 * 2);
                gave[from] += 1;
                took[to] += 1;
            }
            report.spread = self.counts().max().unwrap() - self.counts().min().unwrap();
            if self.homeless == 0 && report.spread <= (mean / 100).max(2) {
                report.level_after.get_or_insert(TICK * tick);
            }
        }
        report.swing = std::iter::zip(gave, took).map(|(gave, took)| gave.min(took)).max().unwrap();
        report
    }

    fn counts(&self) -> impl Iterator<Item = u32> {
        let alive = self.servers.iter().filter(|server| server.died.is_none());
        alive.map(|server| server.count.connections - server.leaving)
    }

    /// Returns the moves.
    fn tick(&mut self, reads: &mut u64) -> Vec<(usize, usize)> {
        self.now += TICK;
        self.publish();
        let mut roster = self.roster();
        self.churn();
        for _ in 0..self.homeless.min(self.sessions / 10 / TICKS_PER_SECOND) {
            self.homeless -= u32::from(self.seat(&mut roster, Pick::default()).is_some());
        }
        let mut moves = Vec::new();
        for from in 0..self.servers.len() {
            if self.servers[from].died.is_none() {
                *reads += self.review(from);
                self.shed(from, &mut roster, &mut moves);
            }
        }
        moves
    }

    fn publish(&mut self) {
        let is_listed =
            |server: &Server| server.died.is_none_or(|at| self.now < at + SESSION_TIMEOUT);
        let listed = (0..).zip(&self.servers).filter(|(_, server)| is_listed(server));
        let records = listed.map(|(id, server)| Member { id, count: server.count, cap: u32::MAX });
        self.records.push_back(records.collect());
        if self.records.len() > LAG_TICKS {
            self.records.pop_front();
        }
        for server in &mut self.servers {
            server.count.connections -= mem::take(&mut server.leaving);
        }
    }

    fn late_records(&mut self) -> usize {
        self.rng.usize(..self.records.len().div_ceil(2))
    }

    fn roster(&mut self) -> Roster<usize> {
        let (mut roster, late) = (Roster::default(), self.late_records());
        let listing = |member: &Member| Listing {
            count: Some(member.count),
            ..Listing::new(member.id as usize)
        };
        roster.list(self.records[late].iter().map(listing), self.now);
        roster
    }

    fn churn(&mut self) {
        let chance = f64::from(CHURN * TICKS_PER_SECOND).recip();
        for server in self.servers.iter_mut().filter(|server| server.died.is_none()) {
            let closed = (f64::from(server.count.connections) * chance + self.rng.f64()) as u32;
            server.count.connections -= closed;
            self.homeless += closed;
        }
    }

    /// Walks `pick` against the true counts, and counts the session in.
    fn seat(&mut self, roster: &mut Roster<usize>, mut pick: Pick<usize>) -> Option<usize> {
        let load = |server: &usize| {
            Some(&self.servers[*server]).filter(|it| it.died.is_none()).map(|it| it.count.load())
        };
        let chosen = loop {
            let granted = match pick.next_round(roster, &mut self.rng)? {
                Round::Checked { server, ceiling } => {
                    let is_above = load(&server).map(|load| load > ceiling);
                    if is_above == Some(true) {
                        pick.above_ceiling(&server);
                    }
                    (is_above == Some(false)).then_some(server)
                }
                Round::Seats(servers) => (servers.into_iter())
                    .filter_map(|server| Some((load(&server)?, server)))
                    .min_by(|a, b| a.0.total_cmp(&b.0))
                    .map(|(_, server)| server),
            };
            if let Some(server) = granted {
                break server;
            }
        };
        self.servers[chosen].count.connections += 1;
        Some(chosen)
    }

    /// Returns the number of records read.
    fn review(&mut self, id: usize) -> u64 {
        if self.now < self.servers[id].review_at {
            return 0;
        }
        let late = self.late_records();
        let (server, records) = (&mut self.servers[id], &self.records[late]);
        let own = Member { id: id as u64, count: server.count, cap: u32::MAX };
        let peers = records.iter().copied().filter(|peer| peer.id != own.id);
        let answers = mem::take(&mut server.answers);
        server.plan =
            server.rebalancer.review(own, peers, answers, TOLERANCE, self.now, &mut self.rng);
        server.review_at = self.now + server.rebalancer.period(&mut self.rng);
        records.len() as u64
    }

    fn shed(&mut self, from: usize, roster: &mut Roster<usize>, moves: &mut Vec<(usize, usize)>) {
        for _ in 0..OFFERS_PER_TICK {
            let Server { count, plan, answers, leaving, .. } = self.servers[from];
            let connections = count.connections.saturating_sub(leaving + answers.no_seat);
            let Some(offer) = plan.and_then(|plan| plan.offer(Count { connections, ..count }))
            else {
                return self.servers[from].plan = None;
            };
            let to = self.seat(roster, Pick::default().leaving(from, offer));
            let Server { answers, leaving, .. } = &mut self.servers[from];
            answers.no_seat += u32::from(to.is_none());
            answers.moved += u32::from(to.is_some());
            *leaving += u32::from(to.is_some());
            moves.extend(to.map(|to| (from, to)));
        }
    }
}

/// Takes a fleet through its life, giving each event `seconds` to settle.
pub fn life_story(servers: usize, sessions: u32, seconds: u32) -> Vec<(&'static str, Report)> {
    let mut fleet = Fleet::new(servers, sessions, 1);
    let mut after = |name, event: &dyn Fn(&mut Fleet)| {
        event(&mut fleet);
        (name, fleet.run(seconds))
    };
    vec![
        after("all sessions arrive", &|_| {}),
        after("only churn", &|_| {}),
        after("one server joins", &|fleet| fleet.join(1)),
        after("a tenth more join", &|fleet| fleet.join(servers / 10)),
        after("a twentieth crash", &|fleet| fleet.crash(servers / 20)),
        after("they restart", &|fleet| fleet.join(servers / 20)),
    ]
}
