//! The soak's servers and clients under its schedule of faults, on a network that the seed chooses.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use zklb_client::{Address, Client, Service};
use zklb_server::Server;
use zklb_soak::cast::{
    BETWEEN_LOOKS, HEAL_WITHIN, HEARTBEAT, Member, Role, SESSION_TIMEOUT, SETTLE_WITHIN,
};
use zklb_soak::census::{Census, Load};
use zklb_soak::check::is_settled;
use zklb_soak::history::{Entry, Event, Recorder};
use zklb_soak::schedule::{Cue, Fault, Harm, Victims, Way, episodes, steps};
use zklb_soak::workload;

use crate::{Cluster, Host, Network, Partition, SimServer, World, eventually, simulate};

/// The episodes of one run: two rounds, each of which has every theme.
pub const EPISODES: usize = 10;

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
        let stage = Stage::assemble(world, history, caches).await;
        stage.settle().await;
        for cues in episodes(seed, Victims::SESSIONS).take(EPISODES) {
            stage.play(&cues).await;
            stage.settle().await;
        }
        stage.dismissed.cancel();
        eventually("the clients to finish", || !stage.clients.iter().any(Host::is_running)).await;
    });
    let mut entries = std::mem::take(&mut *entries.lock().unwrap());
    entries.sort_by(|a, b| a.at.total_cmp(&b.at));
    entries
}

struct Stage {
    cluster: Cluster,
    service: Service,
    servers: Vec<SimServer>,
    clients: Vec<Host>,
    history: Recorder,
    /// The clients' cache files are real ones.
    caches: TempDir,
    dismissed: CancellationToken,
}

impl Stage {
    async fn assemble(world: World, history: Recorder, caches: TempDir) -> Self {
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
        let stage = Self {
            cluster,
            service,
            servers,
            clients,
            history,
            caches,
            dismissed: CancellationToken::new(),
        };
        Role::Client.members().for_each(|client| stage.start_client(client));
        stage
    }

    fn start_client(&self, member: Member) {
        let settings = Client::builder(self.service.clone())
            .heartbeat(HEARTBEAT)
            .cache_file(self.caches.path().join(member.to_string()));
        let addresses = Vec::from_iter(self.servers.iter().map(SimServer::address));
        let history = self.history.of(member);
        let dismissed = self.dismissed.clone();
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
                dismissed.cancelled(),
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

    async fn play(&self, cues: &[Cue]) {
        let began = Instant::now();
        for (time, fault, begins) in steps(cues) {
            sleep_until(began + time).await;
            if begins {
                self.record(Event::Struck(fault));
                self.strike(fault);
            } else {
                self.heal(fault).await;
                self.record(Event::Healed(fault));
            }
        }
    }

    fn strike(&self, fault @ Fault { harm, victim }: Fault) {
        let host = self.host(victim);
        match harm {
            Harm::Kill => host.kill(),
            Harm::Stop => self.servers[victim.1].stop(),
            Harm::Freeze => host.pause(),
            Harm::Isolate(way) | Harm::Sever(way) => {
                // A server's clients send it requests, and it sends its own to ZooKeeper.
                let is_asked = victim.0 == Role::Node || matches!(harm, Harm::Sever(_));
                let partition = match (way, is_asked) {
                    (Way::Both, _) => Partition::Both,
                    (Way::Reset, _) => Partition::Reject,
                    (Way::Requests, true) | (Way::Replies, false) => Partition::Inbound,
                    (Way::Requests, false) | (Way::Replies, true) => Partition::Outbound,
                };
                self.cut_off_from(fault)
                    .for_each(|peer| self.cluster.world.partition(host.ip, peer.ip, partition));
            }
            Harm::Reconfigure(_) | Harm::BackUp | Harm::Restore => {
                unreachable!("{fault} is not in the simulation's schedule")
            }
        }
    }

    async fn heal(&self, fault @ Fault { harm, victim }: Fault) {
        let host = self.host(victim);
        match (harm, victim.0) {
            (Harm::Kill, Role::Node) => self.cluster.restart_zookeeper(),
            (Harm::Kill, Role::Client) => self.start_client(victim),
            (Harm::Kill | Harm::Stop, _) => {
                let server = &self.servers[victim.1];
                if timeout(HEAL_WITHIN, server.exit()).await.is_err() {
                    self.record(Event::Crashed(format!("{victim} does not exit")));
                }
                server.restart();
            }
            (Harm::Freeze, _) => host.resume(),
            (Harm::Isolate(_) | Harm::Sever(_), _) => {
                self.cut_off_from(fault).for_each(|peer| self.cluster.world.heal(host.ip, peer.ip));
                // A connection that has lost a segment for good is cut off until its heartbeat tells.
                if harm == Harm::Sever(Way::Reset) {
                    sleep(HEARTBEAT).await;
                }
            }
            (Harm::Reconfigure(_) | Harm::BackUp | Harm::Restore, _) => {
                unreachable!("{fault} is not in the simulation's schedule")
            }
        }
    }

    /// The hosts on the other side of a partition.
    fn cut_off_from(&self, Fault { harm, victim }: Fault) -> impl Iterator<Item = &Host> {
        let roles: &[Role] = match (harm, victim.0) {
            (Harm::Sever(_), _) => &[Role::Client],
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
            sleep(BETWEEN_LOOKS).await;
            let census = self.census(began.elapsed());
            if is_settled(&census) || began.elapsed() > SETTLE_WITHIN {
                return self.record(Event::Census(census));
            }
        }
    }

    fn census(&self, after: Duration) -> Census {
        let load = |(server, it): (Member, &SimServer)| Load {
            server,
            connections: it.count() as usize,
            published: self.cluster.published(it).into_iter().map(|count| count as usize).collect(),
        };
        let zookeeper = self.cluster.model.statistics();
        Census {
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
