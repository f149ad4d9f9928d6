//! Observed programs, which are levelled and drained by the listeners that hold their connections.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use zklb_client::{Connector, Stream};
use zklb_net::sys::{self, Traffic};
use zklb_registry::Record;
use zklb_server::Builder;
use zklb_server::extension::{ExternalServer, Health};
use zklb_sim::{Cluster, Host, Network, eventually, spread};

use crate::{QUIET, ms, on_a_lan, with_seeds};

/// A program that holds each connection until its client hangs up, and an observer that counts those as the kernel would.
struct Observed {
    host: Host,
    stop: CancellationToken,
}

impl Observed {
    async fn start(cluster: &Cluster, settings: Builder) -> Self {
        let observed = Self { host: cluster.host("program"), stop: CancellationToken::new() };
        let address = SocketAddr::new(observed.host.ip, Cluster::PORT);
        let stop = observed.stop.clone();
        observed.host.start(async move {
            let port = sys::listen(address, Traffic::Bytes).await.unwrap();
            let open = Rc::new(());
            let counted = Rc::downgrade(&open);
            spawn_local(async move {
                loop {
                    let (mut socket, _) = port.accept().await.unwrap();
                    let open = open.clone();
                    spawn_local(async move { drop((socket.read_u8().await, open)) });
                }
            });
            let server = ExternalServer::new(settings, address, None).unwrap();
            server.handle().set_health(Health::Up);
            let count = async {
                let mut last = None;
                loop {
                    let open = counted.strong_count() as u32 - 1;
                    if last.replace(open) != Some(open) {
                        server.counted(open, Record::revision_now());
                    }
                    sleep(ms(25)).await;
                }
            };
            tokio::select! {
                () = server.serve(stop.cancelled()) => {}
                () = count => {}
            }
        });
        eventually("its record", || !cluster.published(&observed.host).is_empty()).await;
        observed
    }

    async fn many(cluster: &Cluster, count: usize, settings: Builder) -> Vec<Self> {
        let mut programs = Vec::new();
        for _ in 0..count {
            programs.push(Self::start(cluster, settings.clone()).await);
        }
        programs
    }
}

/// What a client does with its old connection when it is asked to leave.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Old {
    Closes,
    /// It stays open beside the new one, as for a streaming call that never ends.
    Stays,
}

/// Clients behind a number of listeners, each of which is a process on a host of its own.
#[derive(Clone, Default)]
struct Clients {
    /// The host of the server that each client last connected to.
    servers: Rc<RefCell<Vec<Option<String>>>>,
    reconnects: Rc<Cell<u32>>,
}

impl Clients {
    /// Starts one listener for each of `shares`, with so many clients.
    fn start(cluster: &Cluster, shares: &[usize], old: Old) -> Self {
        let clients = Self::default();
        for &share in shares {
            let service = cluster.service();
            let clients = clients.clone();
            cluster.host("listener").start(async move {
                let connector = Connector::new(service);
                for _ in 0..share {
                    spawn_local(clients.clone().run_one(connector.clone(), old));
                }
                std::future::pending().await
            });
        }
        clients
    }

    async fn run_one(self, connector: Connector, old: Old) {
        let number = self.servers.borrow().len();
        self.servers.borrow_mut().push(None);
        let mut kept = Vec::<Stream>::new();
        loop {
            let stream = connector.connect().await.unwrap();
            self.servers.borrow_mut()[number] = Some(stream.server().host().to_string());
            stream.asked_to_leave().await;
            // A goodbye waits for a good moment, and the client takes its time.
            sleep(ms(fastrand::u64(..1000))).await;
            self.reconnects.set(self.reconnects.get() + 1);
            kept.extend(Some(stream).filter(|_| old == Old::Stays));
        }
    }

    fn counts(&self, programs: &[Observed]) -> Vec<u32> {
        let servers = self.servers.borrow();
        let count = |program: &Observed| {
            let host = Some(program.host.ip.to_string());
            servers.iter().filter(|server| **server == host).count() as u32
        };
        programs.iter().map(count).collect()
    }

    /// Adds a program to a level fleet, and checks that it gets its share and that the fleet then rests. Returns how long
    /// that took, and the reconnects over the fewest that could have done it.
    async fn join(&self, cluster: &Cluster, programs: &mut Vec<Observed>) -> (Duration, f64) {
        let total = self.servers.borrow().len() as u32;
        // The default tolerance is a twentieth of the level, and at least two connections.
        let is_level = |programs: &[Observed]| {
            spread(&self.counts(programs)) <= (total / programs.len() as u32 / 20).max(2)
        };
        sleep(QUIET).await;
        assert!(is_level(programs), "{:?}", self.counts(programs));
        self.reconnects.set(0);

        programs.push(Observed::start(cluster, cluster.settings()).await);
        let began = Instant::now();
        let mut level_after = Duration::ZERO;
        while began.elapsed() < QUIET * 2 {
            if !is_level(programs) {
                level_after = began.elapsed();
            }
            sleep(ms(100)).await;
        }
        let reconnects = self.reconnects.get();
        sleep(QUIET).await;
        println!("{:?} after {level_after:?} and {reconnects} reconnects", self.counts(programs));
        assert!(is_level(programs) && self.reconnects.get() == reconnects);
        (level_after, f64::from(reconnects) / f64::from(total / programs.len() as u32))
    }
}

async fn a_join_is_level_with_no_herd(cluster: Cluster, shares: &[usize], within: Duration) {
    let mut programs = Observed::many(&cluster, 3, cluster.settings()).await;
    let clients = Clients::start(&cluster, shares, Old::Closes);
    let (time, reconnects) = clients.join(&cluster, &mut programs).await;
    assert!(time < within && reconnects <= 1.15, "{time:?}, {reconnects}");
}

#[test]
fn one_listener_levels_a_join() {
    on_a_lan(async |cluster| a_join_is_level_with_no_herd(cluster, &[200], ms(10_000)).await);
}

#[test]
fn two_unequal_listeners_level_a_join() {
    with_seeds(0..20, Network::LAN, async |cluster| {
        a_join_is_level_with_no_herd(cluster, &[45, 15], ms(10_000)).await;
    });
}

#[test]
fn four_listeners_level_a_join() {
    on_a_lan(async |cluster| {
        a_join_is_level_with_no_herd(cluster, &[110, 50, 30, 10], ms(10_000)).await;
    });
}

#[test]
fn fifty_listeners_level_a_join() {
    on_a_lan(async |cluster| a_join_is_level_with_no_herd(cluster, &[4; 50], QUIET).await);
}

#[test]
fn connections_that_were_asked_and_stay_are_no_load_in_the_next_join() {
    on_a_lan(async |cluster| {
        let mut programs = Observed::many(&cluster, 3, cluster.settings()).await;
        let clients = Clients::start(&cluster, &[90, 30], Old::Stays);
        for _ in 0..2 {
            let (time, reconnects) = clients.join(&cluster, &mut programs).await;
            assert!(time < QUIET && reconnects <= 1.15, "{time:?}, {reconnects}");
            let published = programs.iter().flat_map(|it| cluster.published(&it.host));
            assert_eq!(Vec::from_iter(published), clients.counts(&programs));
        }
    });
}

#[test]
fn the_rate_of_rebalancing_holds_over_all_listeners() {
    on_a_lan(async |cluster| {
        let mut programs = Observed::many(&cluster, 1, cluster.settings()).await;
        cluster.set(None, "rebalance-rate", "5").await;
        let clients = Clients::start(&cluster, &[50; 4], Old::Closes);
        sleep(QUIET).await;
        programs.push(Observed::start(&cluster, cluster.settings()).await);
        sleep(ms(12_000)).await;
        assert!((15..=60).contains(&clients.reconnects.get()), "{:?}", clients.reconnects);
    });
}

#[test]
fn a_stopping_observer_is_drained_unless_its_program_is_the_last() {
    on_a_lan(async |cluster| {
        let programs = Observed::many(&cluster, 2, cluster.settings()).await;
        let clients = Clients::start(&cluster, &[30, 10], Old::Closes);
        sleep(QUIET).await;
        let before = clients.reconnects.get() + clients.counts(&programs)[0];

        let began = Instant::now();
        programs[0].stop.cancel();
        eventually("it to exit", || !programs[0].host.is_running()).await;
        assert!(began.elapsed() < ms(2000), "{:?}", began.elapsed());
        sleep(QUIET).await;
        assert_eq!((clients.counts(&programs), clients.reconnects.get()), (vec![0, 40], before));

        programs[1].stop.cancel();
        sleep(ms(9000)).await;
        assert_eq!(clients.reconnects.get(), before);
    });
}

#[test]
fn with_no_listener_that_moves_an_observer_reads_nothing() {
    on_a_lan(async |cluster| {
        let mut programs = Observed::many(&cluster, 1, cluster.settings()).await;
        let connector = Connector::new(cluster.service());
        let mut streams = Vec::new();
        for _ in 0..20 {
            streams.push(connector.connect().await.unwrap());
        }
        programs.push(Observed::start(&cluster, cluster.settings()).await);
        sleep(QUIET).await;
        let before = cluster.model.statistics().reads;
        sleep(QUIET).await;
        assert_eq!(cluster.model.statistics().reads, before);
    });
}
