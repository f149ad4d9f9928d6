//! Keys under a seeded schedule of moves and faults.
//!
//! Each step is planned or unplanned. A planned step deploys, drains or changes weights, perhaps under a fault that is
//! too brief to end a lease or a session, and must cost nothing. An unplanned one may cost calls, pushes and a key's
//! state, but none silently. No step may let a key have two owners.

mod workload;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{LocalBoxFuture, join_all};
use tokio::time::sleep;
use zklb_registry::{Drain, DrainOrder, Folder, Registry};
use zklb_server::Server;

pub use self::workload::{Costs, Ledger, edit, serve};
use crate::{Cluster, Host, Network, Partition, SimServer, eventually, simulate};

const SERVERS: usize = 4;
const CLIENTS: usize = 3;
const KEYS: usize = 6;
const SESSION_TIMEOUT: Duration = Duration::from_secs(4);

/// What a run has been through.
#[derive(Debug)]
pub struct Outcome {
    pub faults: usize,
    /// How often a key has been opened with the state of its last owner.
    pub moves: u32,
    pub violations: Vec<String>,
}

pub fn run(seed: u64, steps: usize) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let latency = Duration::from_millis(rng.choice([2, 5, 5, 10]).unwrap());
    let network = Network { latency, loss: rng.choice([0.0, 0.001]).unwrap(), ..Network::LAN };
    simulate(seed, network, async move |world| {
        let run = Run::start(Cluster::start(world));
        run.settle().await;
        let mut faults = 0;
        for step in 0..steps {
            let is_planned = rng.bool();
            let before = run.ledger().costs;
            let injected = if is_planned { run.planned(&mut rng) } else { run.unplanned(&mut rng) };
            faults += join_all(injected).await.len();
            // A lease that has been in doubt ends within this time, or not at all.
            sleep(if is_planned { Duration::ZERO } else { SESSION_TIMEOUT }).await;
            run.settle().await;
            let mut ledger = run.ledger();
            if is_planned && ledger.costs != before {
                let violation =
                    format!("planned step {step} took {before:?} to {:?}", ledger.costs);
                ledger.note(violation);
            }
        }
        let mut ledger = run.ledger();
        Outcome { faults, moves: ledger.moves, violations: std::mem::take(&mut ledger.violations) }
    })
}

struct Run {
    cluster: Cluster,
    servers: Vec<SimServer>,
    clients: Vec<Host>,
    ledger: Arc<Mutex<Ledger>>,
}

/// A fault from its start until it has been healed.
type Fault<'a> = LocalBoxFuture<'a, ()>;

fn up_to(milliseconds: u64, rng: &mut Rng) -> Duration {
    Duration::from_millis(rng.u64(..milliseconds))
}

fn after<'a>(delay: Duration, fault: impl Future<Output = ()> + 'a) -> Fault<'a> {
    Box::pin(async move {
        sleep(delay).await;
        fault.await;
    })
}

impl Run {
    fn start(cluster: Cluster) -> Self {
        let ledger = Arc::<Mutex<Ledger>>::default();
        let service = cluster.service().session_timeout(SESSION_TIMEOUT);
        let settings = Server::builder().register(service.clone());
        let servers = (0..SERVERS).map(|_| serve(&cluster, settings.clone(), &ledger)).collect();
        let keys = Vec::from_iter((0..KEYS).map(|number| format!("key-{number}")));
        let clients =
            (0..CLIENTS).map(|_| edit(&cluster, service.clone(), &keys, &ledger)).collect();
        Self { cluster, servers, clients, ledger }
    }

    fn ledger(&self) -> std::sync::MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    /// Waits until every server is listed, and every session has made an edit and has seen it.
    async fn settle(&self) {
        let is_listed = |server: &SimServer| self.cluster.published(server).len() == 1;
        eventually("the records", || self.servers.iter().all(is_listed)).await;
        for _ in 0..2 {
            self.ledger().served.clear();
            eventually("every session", || self.ledger().served.len() == CLIENTS * KEYS).await;
        }
    }

    fn planned(&self, rng: &mut Rng) -> Vec<Fault<'_>> {
        let mut servers = Vec::from_iter(&self.servers);
        rng.shuffle(&mut servers);
        let mut faults = Vec::new();
        for server in &servers[..rng.usize(1..=2)] {
            faults.push(self.change(server, rng));
        }
        let (length, delay) = (up_to(700, rng), up_to(150, rng));
        faults.push(match rng.u8(..4) {
            0 => after(delay, self.pause(servers[rng.usize(..SERVERS)], length)),
            1 => after(delay, self.pause(&self.clients[0], length)),
            2 => after(
                delay,
                self.cut(servers[rng.usize(..SERVERS)], &self.cluster.zk, Partition::Both, length),
            ),
            // Servers talk to each other only to hand keys over, so this may last longer.
            _ => after(
                delay,
                self.cut(
                    servers[0],
                    servers[rng.usize(2..SERVERS)],
                    any_partition(rng),
                    3 * length,
                ),
            ),
        });
        faults
    }

    fn unplanned(&self, rng: &mut Rng) -> Vec<Fault<'_>> {
        let mut servers = Vec::from_iter(&self.servers);
        rng.shuffle(&mut servers);
        let mut faults = vec![self.change(servers[0], rng)];
        for (number, server) in
            servers.iter().copied().enumerate().skip(rng.usize(..2)).take(rng.usize(1..=3))
        {
            let (length, delay, partition) =
                (up_to(8000, rng), up_to(200, rng), any_partition(rng));
            faults.push(match rng.u8(..7) {
                0 => after(delay, async move {
                    server.kill();
                    sleep(length).await;
                    server.restart();
                }),
                1 | 2 => after(delay, self.pause(server, length)),
                3 => after(delay, self.cut(server, &self.cluster.zk, partition, length)),
                4 => after(
                    delay,
                    self.cut(server, &self.clients[number % CLIENTS], partition, length),
                ),
                5 => after(
                    delay,
                    self.cut(server, servers[(number + 1) % SERVERS], partition, length),
                ),
                _ => after(delay, async move {
                    self.cluster.zk.kill();
                    sleep(length).await;
                    self.cluster.restart_zookeeper();
                }),
            });
        }
        faults
    }

    /// Makes keys move off `server`, or on to it.
    fn change<'a>(&'a self, server: &'a SimServer, rng: &mut Rng) -> Fault<'a> {
        let (delay, weight, length) = (up_to(100, rng), rng.u32(1..=4), up_to(1500, rng));
        match rng.u8(..4) {
            0 | 1 => after(delay, async move {
                server.stop();
                // A fault may have restarted it meanwhile.
                let _ = tokio::time::timeout(Duration::from_secs(20), server.exit()).await;
                if !server.is_running() {
                    server.restart();
                }
            }),
            2 => after(delay, self.drain(server, length)),
            _ => after(delay, async move {
                self.cluster.try_to_set(Some(server), "weight", &weight.to_string()).await.ok();
                sleep(Duration::from_secs(2)).await;
            }),
        }
    }

    async fn drain(&self, server: &SimServer, length: Duration) {
        let registry = Registry::open(self.cluster.service());
        let listed = Folder::new(&registry).read().await;
        let entries = listed.iter().flat_map(|listed| listed.entries());
        for entry in entries.filter(|it| it.record.address == server.address()) {
            let drain = Drain::of(&registry, &entry.id).unwrap();
            drain.order(DrainOrder::new(None)).await.ok();
            sleep(length).await;
            while drain.withdraw().await.is_err() {}
        }
        registry.close().await;
    }

    async fn pause(&self, host: &Host, length: Duration) {
        host.pause();
        sleep(length).await;
        host.resume();
    }

    async fn cut(&self, host: &Host, peer: &Host, partition: Partition, length: Duration) {
        self.cluster.world.partition(host.ip, peer.ip, partition);
        sleep(length).await;
        self.cluster.world.heal(host.ip, peer.ip);
    }
}

fn any_partition(rng: &mut Rng) -> Partition {
    rng.choice([Partition::Both, Partition::Outbound, Partition::Inbound, Partition::Reject])
        .unwrap()
}
