//! A fleet on a made-up clock, in which every decision is the real `balance` code's.
//!
//! Servers write at their real pace, and the records are read half a second to a second after that. Clients
//! share each sample among a hundred picks, and know nothing else: the worst case for herding.
//! A crashed server stays listed for a session timeout. A moving session counts on
//! both its servers for a tick.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use fastrand::Rng;
use zklb_balance::{
    Answers, Count, Listing, Member, Pick, Plan, Rebalancer, Roster, Round, Sampler, write_gap,
};

const TICKS_PER_SECOND: u32 = 10;
const TICK: Duration = Duration::from_millis(1000 / TICKS_PER_SECOND as u64);
const LAG_TICKS: usize = 10;
const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const TOLERANCE: f64 = 0.01;
const OFFERS_PER_TICK: u32 = 100 / TICKS_PER_SECOND;
/// Each second, one in this many sessions closes, and another opens.
const CHURN: u32 = 2000;
const PICKS_PER_READ: u32 = 100;

/// The name of a server's record. Names are in random order, and short because each server keeps them all.
type Name = u16;

struct Server {
    count: Count,
    died: Option<Instant>,
    /// The count in its record, and when that may next be written.
    written: (Count, Instant),
    peers: Sampler<Name>,
    /// The version of the list that `peers` has.
    listed: Option<u32>,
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
    /// When the spread of the counts was first at most 1% of the mean or 2 sessions, if it ever was.
    pub level_after: Option<Duration>,
    /// When the spread was first at most 3% of the mean or 2 sessions, if it ever was.
    pub nearly_level_after: Option<Duration>,
    /// The highest count minus the lowest, at the end.
    pub spread: u32,
    /// The sessions that were over the mean at the start: the fewest moves that make all equal.
    pub excess: u32,
    /// The sessions that had no server at the start.
    pub unplaced: u32,
    /// Moves in all.
    pub moves: u32,
    /// Moves in the last third of the time.
    pub late_moves: u32,
    /// The most sessions that one server both gave up and took: the size of any oscillation.
    pub swing: u32,
    /// Records that servers read.
    pub reads: u64,
    /// Names that servers listed.
    pub names: u64,
    /// Records that servers wrote.
    pub writes: u64,
}

/// The servers, and the sessions that look for one.
pub struct Fleet {
    servers: Vec<Server>,
    /// Each server's name, and the server that has each name.
    names: Vec<Name>,
    owners: Vec<usize>,
    /// The names that are in ZooKeeper, and a number that changes with them.
    list: (Vec<Name>, u32),
    /// Each server's record at each recent tick, the oldest first.
    records: VecDeque<Vec<Count>>,
    /// What the clients know.
    roster: Roster<usize>,
    sampler: Sampler<Name>,
    picks_since_read: u32,
    report: Report,
    sessions: u32,
    unplaced: u32,
    now: Instant,
    rng: Rng,
}

impl Fleet {
    /// Empty `servers`, at which `sessions` arrive within ten seconds.
    pub fn new(servers: usize, sessions: u32, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut names = Vec::from_iter(0..=Name::MAX);
        rng.shuffle(&mut names);
        let mut owners = Vec::from_iter(0..names.len());
        owners.sort_by_key(|id| names[*id]);
        let mut fleet = Self {
            servers: Vec::new(),
            names,
            owners,
            list: Default::default(),
            records: VecDeque::new(),
            roster: Roster::default(),
            sampler: Sampler::for_picks(),
            picks_since_read: 0,
            report: Report::default(),
            sessions,
            unplaced: sessions,
            now: Instant::now(),
            rng,
        };
        fleet.join(servers);
        fleet
    }

    /// Adds `count` empty servers.
    pub fn join(&mut self, count: usize) {
        let new = || Server {
            count: Count::default(),
            died: None,
            written: (Count::default(), self.now),
            peers: Sampler::for_reviews(),
            listed: None,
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
            self.unplaced += server.count.connections - mem::take(&mut server.leaving);
        }
    }

    /// Lets `seconds` pass.
    pub fn run(&mut self, seconds: u32) -> Report {
        let mean = self.sessions / self.counts().count() as u32;
        self.report = Report {
            excess: self.counts().map(|n| n.saturating_sub(mean)).sum(),
            unplaced: self.unplaced,
            ..Report::default()
        };
        let mut gave = vec![0_u32; self.servers.len()];
        let mut took = vec![0; self.servers.len()];
        let ticks = seconds * TICKS_PER_SECOND;
        for tick in 1..=ticks {
            for (from, to) in self.tick() {
                self.report.moves += 1;
                self.report.late_moves += u32::from(tick > ticks / 3 * 2);
                gave[from] += 1;
                took[to] += 1;
            }
            self.report.spread = self.counts().max().unwrap() - self.counts().min().unwrap();
            let Report { spread, level_after, nearly_level_after, .. } = &mut self.report;
            for (percent, after) in [(1, level_after), (3, nearly_level_after)] {
                if self.unplaced == 0 && *spread <= (mean * percent / 100).max(2) {
                    after.get_or_insert(TICK * tick);
                }
            }
        }
        let swing = std::iter::zip(gave, took).map(|(gave, took)| gave.min(took)).max().unwrap();
        Report { swing, ..self.report }
    }

    fn counts(&self) -> impl Iterator<Item = u32> {
        let alive = self.servers.iter().filter(|server| server.died.is_none());
        alive.map(|server| server.count.connections - server.leaving)
    }

    /// Lets one tick pass, and returns each move as the indices of its two servers.
    fn tick(&mut self) -> Vec<(usize, usize)> {
        self.now += TICK;
        self.publish();
        self.follow_list();
        self.read_sample();
        self.churn();
        for _ in 0..self.unplaced.min(self.sessions / 10 / TICKS_PER_SECOND) {
            self.unplaced -= u32::from(self.seat(Pick::default()).is_some());
        }
        let mut moves = Vec::new();
        for from in 0..self.servers.len() {
            if self.servers[from].died.is_none() {
                self.review(from);
                self.shed(from, &mut moves);
            }
        }
        moves
    }

    fn publish(&mut self) {
        let gap = write_gap(self.list.0.len());
        for Server { count, written, leaving, .. } in &mut self.servers {
            if *count != written.0 && self.now >= written.1 {
                *written = (*count, self.now + gap);
                self.report.writes += 1;
            }
            count.connections -= mem::take(leaving);
        }
        self.records.push_back(self.servers.iter().map(|server| server.written.0).collect());
        if self.records.len() > LAG_TICKS {
            self.records.pop_front();
        }
    }

    /// Has the clients see any join or leave.
    fn follow_list(&mut self) {
        let is_listed =
            |id: &usize| self.servers[*id].died.is_none_or(|at| self.now < at + SESSION_TIMEOUT);
        let ids = Vec::from_iter((0..self.servers.len()).filter(is_listed));
        let names = Vec::from_iter(ids.iter().map(|id| self.names[*id]));
        if names != self.list.0 {
            self.roster.list(ids.into_iter().map(Listing::new), self.now);
            self.sampler.list(names.clone(), &mut self.rng);
            self.list = (names, self.list.1 + 1);
        }
    }

    /// Reads the records of a sample, each with the number of servers that it stands for.
    fn read(&mut self, sampler: &mut Sampler<Name>) -> Vec<(Member, f64)> {
        let records = &self.records[self.rng.usize(..self.records.len().div_ceil(2))];
        let member = |(name, share): (Name, f64)| {
            let id = self.owners[usize::from(name)];
            let is_listed = self.servers[id].died.is_none_or(|at| self.now < at + SESSION_TIMEOUT);
            let count = records.get(id).copied().unwrap_or_default();
            is_listed.then_some((Member { id: id as u64, count, cap: u32::MAX, work: None }, share))
        };
        let sample = Vec::from_iter(sampler.draw(&mut self.rng).into_iter().filter_map(member));
        sampler.seen(sample.iter().map(|(it, _)| (self.names[it.id as usize], it.count.load())));
        sample
    }

    fn read_sample(&mut self) {
        let mut sampler = mem::replace(&mut self.sampler, Sampler::for_picks());
        let listing = |(member, _): (Member, f64)| Listing {
            count: Some(member.count),
            ..Listing::new(member.id as usize)
        };
        let sample = self.read(&mut sampler);
        self.roster.sample(sample.into_iter().map(listing), self.now);
        self.sampler = sampler;
        self.picks_since_read = 0;
    }

    fn churn(&mut self) {
        let chance = f64::from(CHURN * TICKS_PER_SECOND).recip();
        for server in self.servers.iter_mut().filter(|server| server.died.is_none()) {
            let closed = (f64::from(server.count.connections) * chance + self.rng.f64()) as u32;
            server.count.connections -= closed;
            self.unplaced += closed;
        }
    }

    /// Walks `pick` against the true counts, and counts the session in.
    fn seat(&mut self, mut pick: Pick<usize>) -> Option<usize> {
        if self.picks_since_read == PICKS_PER_READ {
            self.read_sample();
        }
        self.picks_since_read += 1;
        let load = |server: &usize| {
            Some(&self.servers[*server]).filter(|it| it.died.is_none()).map(|it| it.count.load())
        };
        let chosen = loop {
            let granted = match pick.next_round(&mut self.roster, &mut self.rng)? {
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

    fn review(&mut self, id: usize) {
        if self.now < self.servers[id].review_at {
            return;
        }
        let server = &mut self.servers[id];
        let mut peers = mem::replace(&mut server.peers, Sampler::for_reviews());
        if server.listed != Some(self.list.1) && peers.is_turn_to_list(&mut self.rng) {
            peers.list(self.list.0.clone(), &mut self.rng);
            server.listed = Some(self.list.1);
            self.report.names += self.list.0.len() as u64;
        }
        let sample = self.read(&mut peers);
        self.report.reads += sample.len() as u64;

        let server = &mut self.servers[id];
        let own = Member { id: id as u64, count: server.count, cap: u32::MAX, work: None };
        let others = sample.into_iter().filter(|(peer, _)| peer.id != own.id);
        let answers = mem::take(&mut server.answers);
        let rng = &mut self.rng;
        server.plan = server.rebalancer.review(own, others, answers, TOLERANCE, self.now, rng);
        server.rebalancer.set_fleet(peers.servers().len());
        server.peers = peers;
        server.review_at = self.now + server.rebalancer.period(rng);
    }

    fn shed(&mut self, from: usize, moves: &mut Vec<(usize, usize)>) {
        for _ in 0..OFFERS_PER_TICK {
            let Server { count, plan, answers, leaving, .. } = self.servers[from];
            let connections = count.connections.saturating_sub(leaving + answers.no_seat);
            let Some(offer) = plan.and_then(|plan| plan.offer(Count { connections, ..count }))
            else {
                return self.servers[from].plan = None;
            };
            let to = self.seat(Pick::default().leaving(from, offer));
            let Server { answers, leaving, .. } = &mut self.servers[from];
            answers.no_seat += u32::from(to.is_none());
            answers.moved += u32::from(to.is_some());
            *leaving += u32::from(to.is_some());
            moves.extend(to.map(|to| (from, to)));
        }
    }
}

/// Takes a fleet through its start, joins and crashes, and gives each event `seconds` to settle.
pub fn simulate_events(servers: usize, sessions: u32, seconds: u32) -> Vec<(&'static str, Report)> {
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
