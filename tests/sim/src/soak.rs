//! The soak's servers and clients under its schedule of faults, on a network that the seed chooses.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use zklb_client::{Address, Client, Service};
use zklb_server::Server;
use zklb_soak::check::is_settled;
use zklb_soak::history::{Entry, Event, Recorder};
use zklb_soak::members::{
    HEAL_WITHIN, HEARTBEAT, Member, POLL_INTERVAL, Role, SESSION_TIMEOUT, SETTLE_WITHIN,
};
use zklb_soak::schedule::{Cut, Fault, Kind, Targets, TimedFault, phases, steps};
use zklb_soak::snapshot::{Load, Snapshot};
use zklb_soak::workload;

use crate::{Cluster, Host, Network, Partition, SimServer, World, eventually, simulate};

/// The phases of one run: two rounds, each of which has every scenario.
pub const PHASES: usize = 10;

/// The network of the run with this seed.
pub fn network(seed: u64) -> Network {
    Network::random(&mut fastrand::Rng::with_seed(seed))
}

/// Runs `seed`, and returns its history in order of time.
pub fn run(seed: u64) -> Vec<Entry> {
    let entries = Arc::<Mutex<Vec<Entry>>>::default();
    let appended = entries.clone();
    let history = Recorder::new(move |entry| {
        appended.lock().unwrap().push(entry);
        Ok(())
    });
    let caches = TempDir::with_prefix("zklb-sim-").unwrap();
    simulate(seed, network(seed), async move |world| {
        let run = Run::start_members(world, history, caches).await;
        run.settle().await;
        for faults in phases(seed, Targets::SESSIONS).take(PHASES) {
            run.run_phase(&faults).await;
            run.settle().await;
        }
        run.stop_clients.cancel();
        eventually("the clients to finish", || !run.clients.iter().any(Host::is_running)).await;
    });
    let mut entries = std::mem::take(&mut *entries.lock().unwrap());
    entries.sort_by(|a, b| a.at.total_cmp(&b.at));
    entries
}

struct Run {
    cluster: Cluster,
    service: Service,
    servers: Vec<SimServer>,
    clients: Vec<Host>,
    history: Recorder,
    /// The clients' cache files are real ones.
    caches: TempDir,
    stop_clients: CancellationToken,
}

impl Run {
    async fn start_members(world: World, history: Recorder, caches: TempDir) -> Self {
        let cluster = Cluster::start(world);
        let service = cluster.service().session_timeout(SESSION_TIMEOUT);
        let host = |member: Member| cluster.world.host(&member.to_string());
        let start_server = |member| {
            let history = history.of(member);
            let host = host(member);
            let settings = Server::builder().register(service.clone()).stateless(true);
            let echo = move |_| workload::echo(member, history.clone(), None);
            match member.is_concurrent() {
                true => SimServer::concurrent(host, settings, workload::CONCURRENCY, echo),
                false => SimServer::start(host, settings, echo),
            }
        };
        let servers = Vec::from_iter(Role::Server.members().map(start_server));
        let clients = Role::Client.members().map(host).collect();
        // Every wait of a client counts as a stall, so they start once the servers are listed.
        cluster.settles(&servers, 0).await;
        let run = Self {
            cluster,
            service,
            servers,
            clients,
            history,
            caches,
            stop_clients: CancellationToken::new(),
        };
        Role::Client.members().for_each(|client| run.start_client(client));
        run
    }

    fn start_client(&self, member: Member) {
        let settings = Client::builder(self.service.clone())
            .heartbeat(HEARTBEAT)
            .cache_file(self.caches.path().join(member.to_string()));
        let addresses = Vec::from_iter(self.servers.iter().map(SimServer::address));
        let history = self.history.of(member);
        let stop_clients = self.stop_clients.clone();
        self.host(member).start(async move {
            let server_at = |address: &Address| {
                addresses
                    .iter()
                    .position(|it| it == address)
                    .map(|index| Member(Role::Server, index))
            };
            workload::hold_sessions(
                settings.build(),
                member.0.sessions(),
                &server_at,
                &history,
                stop_clients.cancelled(),
            )
            .await
            .unwrap();
        });
    }

    fn host(&self, Member(role, index): Member) -> &Host {
        match role {
            Role::Server => &self.servers[index],
            Role::Client => &self.clients[index],
            _ => &self.cluster.zk,
        }
    }

    async fn run_phase(&self, faults: &[TimedFault]) {
        let began = Instant::now();
        for (time, fault, begins) in steps(faults) {
            sleep_until(began + time).await;
            if begins {
                self.record(Event::Injected(fault));
                self.inject(fault);
            } else {
                self.heal(fault).await;
                self.record(Event::Healed(fault));
            }
        }
    }

    fn inject(&self, fault @ Fault { kind, target }: Fault) {
        let host = self.host(target);
        match kind {
            Kind::Kill => host.kill(),
            Kind::Stop => self.servers[target.1].stop(),
            Kind::Freeze => host.pause(),
            Kind::Isolate(cut) | Kind::Sever(cut) => {
                // A server's clients send it requests, and it sends its own to ZooKeeper.
                let is_asked = target.0 == Role::Node || matches!(kind, Kind::Sever(_));
                let partition = match (cut, is_asked) {
                    (Cut::Both, _) => Partition::Both,
                    (Cut::Reset, _) => Partition::Reject,
                    (Cut::Requests, true) | (Cut::Replies, false) => Partition::Inbound,
                    (Cut::Requests, false) | (Cut::Replies, true) => Partition::Outbound,
                };
                self.cut_off_from(fault)
                    .for_each(|peer| self.cluster.world.partition(host.ip, peer.ip, partition));
            }
            _ => {
                unreachable!("{fault} is not in the simulation's schedule")
            }
        }
    }

    async fn heal(&self, fault @ Fault { kind, target }: Fault) {
        let host = self.host(target);
        match (kind, target.0) {
            (Kind::Kill, Role::Node) => self.cluster.restart_zookeeper(),
            (Kind::Kill, Role::Client) => self.start_client(target),
            (Kind::Kill | Kind::Stop, _) => {
                let server = &self.servers[target.1];
                if timeout(HEAL_WITHIN, server.exit()).await.is_err() {
                    self.record(Event::Crashed(format!("{target} does not exit")));
                }
                server.restart();
            }
            (Kind::Freeze, _) => host.resume(),
            (Kind::Isolate(_) | Kind::Sever(_), _) => {
                self.cut_off_from(fault).for_each(|peer| self.cluster.world.heal(host.ip, peer.ip));
                // A connection that has lost a segment for good is cut off until its heartbeat tells.
                if kind == Kind::Sever(Cut::Reset) {
                    sleep(HEARTBEAT).await;
                }
            }
            _ => {
                unreachable!("{fault} is not in the simulation's schedule")
            }
        }
    }

    /// The hosts on the other side of a partition.
    fn cut_off_from(&self, Fault { kind, target }: Fault) -> impl Iterator<Item = &Host> {
        let roles: &[Role] = match (kind, target.0) {
            (Kind::Sever(_), _) => &[Role::Client],
            (_, Role::Node) => &[Role::Server, Role::Client],
            _ => &[],
        };
        let zookeeper = roles.is_empty().then_some(&self.cluster.zk);
        roles
            .iter()
            .flat_map(|role| role.members())
            .map(|member| self.host(member))
            .chain(zookeeper)
    }

    async fn settle(&self) {
        let began = Instant::now();
        loop {
            sleep(POLL_INTERVAL).await;
            let snapshot = self.snapshot(began.elapsed());
            if is_settled(&snapshot) || began.elapsed() > SETTLE_WITHIN {
                return self.record(Event::Snapshot(snapshot));
            }
        }
    }

    fn snapshot(&self, after: Duration) -> Snapshot {
        let load = |(server, it): (Member, &SimServer)| Load {
            server,
            connections: it.count() as usize,
            published: self.cluster.published(it).into_iter().map(|count| count as usize).collect(),
        };
        let zookeeper = self.cluster.model.statistics();
        Snapshot {
            after: after.as_secs_f64(),
            loads: Role::Server.members().zip(&self.servers).map(load).collect(),
            increments: None,
            footprints: Vec::new(),
            ephemerals: zookeeper.ephemerals,
            persistents: zookeeper.znodes - zookeeper.ephemerals,
            watches: zookeeper.watches,
        }
    }

    fn record(&self, event: Event) {
        self.history.record(event).unwrap();
    }
}
