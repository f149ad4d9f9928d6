//! Observed programs, which are levelled and drained by the listeners that hold their connections.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use zklb_client::{Connector, Stream};
use zklb_net::sys::{self, Traffic};
use zklb_registry::Record;
use zklb_server::extension::{ExternalServer, Health};
use zklb_server::{Balance, Builder};
use zklb_sim::{Cluster, Host, Network, eventually, spread};

use crate::{QUIET, ms, with_seeds};

/// A fleet that has made no move for so long has had several reviews, and is at rest.
const AT_REST: Duration = Duration::from_secs(5);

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
        let settings = settings.advertise(observed.host.ip.into(), None);
        observed.host.start(async move {
            let port = sys::listen(address, Traffic::Bytes).await.unwrap();
            let open = Rc::new(());
            let counted = Rc::downgrade(&open);
            spawn_local(async move {
                loop {
                    let (mut socket, _) = port.accept().await.unwrap();
                    let open = open.clone();
                    spawn_local(async move { drop((copy(&mut socket, &mut sink()).await, open)) });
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
    /// The kilobytes a second that each client sends. Any further ones are silent.
    rates: Rc<[usize]>,
}

impl Clients {
    /// Starts one listener for each of `shares`, with so many clients.
    fn start(cluster: &Cluster, shares: &[usize], old: Old) -> Self {
        Self::sending(cluster, shares, old, &[])
    }

    fn sending(cluster: &Cluster, shares: &[usize], old: Old, rates: &[usize]) -> Self {
        let clients = Self { rates: rates.into(), ..Self::default() };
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
            let mut stream = connector.connect().await.unwrap();
            self.servers.borrow_mut()[number] = Some(stream.server().host().to_string());
            let asked = stream.asked_to_leave();
            let send = async {
                let Some(rate) = self.rates.get(number) else {
                    return std::future::pending().await;
                };
                while stream.write_all(&vec![0; 500 * rate]).await.is_ok() {
                    sleep(ms(500)).await;
                }
            };
            tokio::select! {
                () = asked => {}
                () = send => {}
            }
            // A goodbye waits for a good moment, and the client takes its time.
            sleep(ms(fastrand::u64(..1000))).await;
            self.reconnects.set(self.reconnects.get() + 1);
            kept.extend(Some(stream).filter(|_| old == Old::Stays));
        }
    }

    fn counts(&self, programs: &[Observed]) -> Vec<u32> {
        self.totals(programs, |_| 1)
    }

    /// For each of `programs`, the sum of the `weight` of its clients, which is given their numbers.
    fn totals(&self, programs: &[Observed], weight: impl Fn(usize) -> u32) -> Vec<u32> {
        let servers = self.servers.borrow();
        let total = |program: &Observed| {
            let host = Some(program.host.ip.to_string());
            (0..servers.len()).filter(|client| servers[*client] == host).map(&weight).sum()
        };
        programs.iter().map(total).collect()
    }

    /// Waits until the clients have been level on `programs` for a while, with no reconnect. Returns when they last were
    /// not level, and the most that the last program has had.
    async fn settle(&self, programs: &[Observed]) -> (Instant, u32) {
        let deadline = Instant::now() + QUIET * 2;
        let mut uneven_at = Instant::now();
        let mut changed_at = Instant::now();
        let mut reconnects = self.reconnects.get();
        let mut peak = 0;
        while changed_at.max(uneven_at).elapsed() < AT_REST {
            sleep(ms(100)).await;
            let counts = self.counts(programs);
            assert!(Instant::now() < deadline, "{counts:?}");
            peak = peak.max(counts[programs.len() - 1]);
            if spread(&counts) > 2 || counts.iter().sum::<u32>() != self.count() {
                uneven_at = Instant::now();
            }
            if std::mem::replace(&mut reconnects, self.reconnects.get()) != reconnects {
                changed_at = Instant::now();
            }
        }
        (uneven_at, peak)
    }

    fn count(&self) -> u32 {
        self.servers.borrow().len() as u32
    }

    /// Adds a program to a level fleet. It must get its share `within` a time, and never be overrun. The reconnects may
    /// be `waste` times as many as it needs.
    async fn join(
        &self,
        cluster: &Cluster,
        programs: &mut Vec<Observed>,
        within: Duration,
        waste: f64,
    ) {
        self.settle(programs).await;
        self.reconnects.set(0);
        programs.push(Observed::start(cluster, cluster.settings()).await);
        let began = Instant::now();
        let (level_at, peak) = self.settle(programs).await;

        let time = level_at - began;
        let reconnects = self.reconnects.get();
        let share = self.count() / programs.len() as u32;
        println!(
            "level after {time:?} and {reconnects} reconnects; at most {peak} for a share of {share}"
        );
        assert!(time < within && peak <= share + 2);
        assert!(f64::from(reconnects) <= f64::from(share) * waste);
    }
}

/// Checks a join to three programs, whose clients are behind one listener for each of `shares`.
async fn join(cluster: Cluster, shares: &[usize], within: Duration, waste: f64) {
    let mut programs = Observed::many(&cluster, 3, cluster.settings()).await;
    Clients::start(&cluster, shares, Old::Closes)
        .join(&cluster, &mut programs, within, waste)
        .await;
}

#[test]
fn one_listener_levels_a_join_with_no_needless_reconnect() {
    with_seeds(0..1, Network::LAN, async |cluster| join(cluster, &[120], ms(5000), 1.0).await);
}

#[test]
fn two_unequal_listeners_level_a_join() {
    with_seeds(0..3, Network::LAN, async |cluster| {
        join(cluster, &[45, 15], ms(10_000), 1.15).await
    });
}

#[test]
fn four_listeners_level_a_join() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        join(cluster, &[110, 50, 30, 10], ms(10_000), 1.15).await
    });
}

#[test]
fn fifty_listeners_level_a_join() {
    with_seeds(0..1, Network::LAN, async |cluster| join(cluster, &[4; 50], QUIET, 1.15).await);
}

#[test]
fn connections_that_were_asked_and_stay_are_no_load_in_the_next_join() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let mut programs = Observed::many(&cluster, 3, cluster.settings()).await;
        let clients = Clients::start(&cluster, &[90, 30], Old::Stays);
        for _ in 0..2 {
            clients.join(&cluster, &mut programs, QUIET, 1.15).await;
            let published = programs.iter().flat_map(|it| cluster.published(&it.host));
            assert_eq!(Vec::from_iter(published), clients.counts(&programs));
        }
    });
}

#[test]
fn the_rate_of_rebalancing_holds_over_all_listeners() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let mut programs = Observed::many(&cluster, 1, cluster.settings()).await;
        cluster.set(None, "rebalance-rate", "5").await;
        let clients = Clients::start(&cluster, &[50; 4], Old::Closes);
        sleep(AT_REST).await;
        programs.push(Observed::start(&cluster, cluster.settings()).await);
        sleep(ms(12_000)).await;
        assert!((15..=60).contains(&clients.reconnects.get()), "{:?}", clients.reconnects);
    });
}

#[test]
fn a_stopping_observer_is_drained_unless_its_program_is_the_last() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let programs = Observed::many(&cluster, 2, cluster.settings()).await;
        let clients = Clients::start(&cluster, &[30, 10], Old::Closes);
        sleep(AT_REST).await;
        let before = clients.reconnects.get() + clients.counts(&programs)[0];

        let began = Instant::now();
        programs[0].stop.cancel();
        eventually("it to exit", || !programs[0].host.is_running()).await;
        assert!(began.elapsed() < ms(2000), "{:?}", began.elapsed());
        sleep(AT_REST).await;
        assert_eq!((clients.counts(&programs), clients.reconnects.get()), (vec![0, 40], before));

        programs[1].stop.cancel();
        sleep(ms(9000)).await;
        assert_eq!(clients.reconnects.get(), before);
    });
}

#[test]
fn with_no_listener_that_moves_an_observer_reads_nothing() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let mut programs = Observed::many(&cluster, 1, cluster.settings()).await;
        let connector = Connector::new(cluster.service());
        let mut streams = Vec::new();
        for _ in 0..20 {
            streams.push(connector.connect().await.unwrap());
        }
        programs.push(Observed::start(&cluster, cluster.settings()).await);
        sleep(AT_REST).await;
        let before = cluster.model.statistics().reads;
        sleep(AT_REST).await;
        assert_eq!(cluster.model.statistics().reads, before);
    });
}

#[test]
fn a_drain_that_has_nowhere_to_send_its_clients_goes_on_when_a_server_has_room() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let settings = cluster.settings().drain_timeout(ms(60_000));
        let draining = Observed::start(&cluster, settings.clone()).await;
        let clients = Clients::start(&cluster, &[4], Old::Closes);
        sleep(ms(1000)).await;
        cluster.set(None, "rebalance", "false").await;
        let other = Observed::start(&cluster, settings.max_connections(NonZeroU32::new(4))).await;
        let address = (other.host.ip, Cluster::PORT);
        let mut direct = Vec::new();
        for _ in 0..4 {
            direct.push(sys::TcpStream::connect(address).await.unwrap());
        }
        sleep(ms(1000)).await;

        draining.stop.cancel();
        sleep(AT_REST).await;
        assert_eq!(clients.reconnects.get(), 0);
        drop(direct);
        sleep(AT_REST).await;
        assert_eq!(clients.counts(&[draining, other]), [0, 4]);
    });
}

/// Two programs join one that has 33 clients, of which six are 25 times as busy. Returns the work of each after 40 s.
async fn join_under_unequal_clients(
    cluster: &Cluster,
    balance: Balance,
    shares: &[usize],
) -> Vec<u32> {
    let settings = cluster.settings().balance(balance);
    let mut programs = Observed::many(cluster, 1, settings.clone()).await;
    let rates = Vec::from_iter((0..33).map(|client| if client % 6 == 0 { 25 } else { 1 }));
    let clients = Clients::sending(cluster, shares, Old::Closes, &rates);
    sleep(AT_REST).await;
    programs.extend(Observed::many(cluster, 2, settings).await);
    sleep(ms(40_000)).await;
    let work = clients.totals(&programs, |client| rates[client] as u32);
    println!("{work:?} after {:?} reconnects", clients.reconnects.get());
    work
}

#[test]
fn programs_that_join_get_their_part_of_the_busy_clients_even_by_count() {
    with_seeds(0..2, Network::LAN, async |cluster| {
        let work = join_under_unequal_clients(&cluster, Balance::Connections, &[33]).await;
        assert_eq!(work[0], 2 * 25 + 9);
    });
}

#[test]
fn listeners_level_the_work_of_observed_programs() {
    for shares in [&[33][..], &[22, 11], &[3; 11]] {
        with_seeds(0..1, Network::LAN, async move |cluster| {
            let work = join_under_unequal_clients(&cluster, Balance::Work, shares).await;
            assert!(work.iter().all(|work| *work <= 177 * 115 / 300));
        });
    }
}
