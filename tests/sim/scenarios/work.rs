//! Framed sessions that are balanced by their work.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use tokio::sync::Mutex;
use tokio::time::sleep;
use zklb_client::Client;
use zklb_server::{Balance, Builder, Bytes, Failure};
use zklb_sim::{Cluster, Network, Runner, SimServer, eventually};

use crate::{QUIET, ms, with_seeds};

/// A server that serves one request at a time.
struct Worker {
    server: SimServer,
    /// How long a request takes. With none at all, it fails.
    service_ms: Arc<AtomicU64>,
    requests: Arc<AtomicU32>,
}

impl Worker {
    async fn start(cluster: &Cluster, settings: Builder, service_ms: u64) -> Self {
        let service_ms = Arc::new(AtomicU64::new(service_ms));
        let requests = Arc::<AtomicU32>::default();
        let shared = (service_ms.clone(), requests.clone(), Arc::new(Mutex::new(())));
        let server = cluster.serve(settings.stateless(true), move |_| {
            let shared = shared.clone();
            move |_| {
                let (service_ms, requests, turn) = shared.clone();
                async move {
                    requests.fetch_add(1, Ordering::Relaxed);
                    let time @ 1.. = service_ms.load(Ordering::Relaxed) else {
                        return Err(Failure::from("out of order"));
                    };
                    let _turn = turn.lock().await;
                    sleep(ms(time)).await;
                    Ok(Bytes::new())
                }
            }
        });
        eventually("its record", || !cluster.published(&server).is_empty()).await;
        Self { server, service_ms, requests }
    }

    async fn many(cluster: &Cluster, settings: &Builder, service_ms: &[u64]) -> Vec<Self> {
        let mut workers = Vec::new();
        for service_ms in service_ms {
            workers.push(Self::start(cluster, settings.clone(), *service_ms).await);
        }
        workers
    }
}

fn by_work(cluster: &Cluster) -> Builder {
    cluster.settings().balance(Balance::Work)
}

fn runner(cluster: &Cluster, sessions: usize, rate: u32) -> Runner {
    Runner::start(cluster, Client::builder(cluster.service()), sessions, rate)
}

/// The requests that each gets in the next 5 s.
async fn requests(workers: &[Worker]) -> Vec<u32> {
    workers.iter().for_each(|it| it.requests.store(0, Ordering::Relaxed));
    sleep(ms(5000)).await;
    let requests = Vec::from_iter(workers.iter().map(|it| it.requests.load(Ordering::Relaxed)));
    println!("{requests:?} from {:?}", counts(workers));
    requests
}

fn counts(workers: &[Worker]) -> Vec<u32> {
    workers.iter().map(|it| it.server.count()).collect()
}

fn highest_over_mean(amounts: &[u32]) -> f64 {
    let highest = amounts.iter().copied().max().unwrap();
    f64::from(highest) * amounts.len() as f64 / f64::from(amounts.iter().sum::<u32>())
}

#[test]
fn two_servers_that_join_get_their_part_of_the_work_and_then_nothing_moves() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let mut workers = Worker::many(&cluster, &by_work(&cluster), &[2]).await;
        let runners = [runner(&cluster, 6, 25), runner(&cluster, 27, 1)];
        sleep(ms(5000)).await;
        workers.extend(Worker::many(&cluster, &by_work(&cluster), &[2, 2]).await);
        sleep(ms(35_000)).await;
        assert!(highest_over_mean(&requests(&workers).await) <= 1.15);

        let moves = || runners.iter().map(Runner::moves).sum::<usize>();
        sleep(QUIET).await;
        let before = moves();
        sleep(QUIET).await;
        assert!(moves() == before && before <= 40, "{before} and then {}", moves());
        for runner in &runners {
            runner.finish_unharmed().await;
        }
    });
}

#[test]
fn a_live_setting_relieves_a_slow_server_which_gets_its_share_back_once_it_is_quick() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let workers = Worker::many(&cluster, &cluster.settings(), &[2, 2, 2, 12]).await;
        let runner = runner(&cluster, 80, 3);
        sleep(QUIET).await;
        assert_eq!(counts(&workers), [20; 4]);

        cluster.set(None, "balance", "work").await;
        sleep(ms(35_000)).await;
        assert!((2..=7).contains(&counts(&workers)[3]), "{:?}", counts(&workers));

        workers[3].service_ms.store(2, Ordering::Relaxed);
        sleep(ms(40_000)).await;
        assert!(highest_over_mean(&requests(&workers).await) <= 1.15);
        runner.finish_unharmed().await;
    });
}

#[test]
fn new_sessions_go_where_there_is_room_for_work_within_the_caps_though_nothing_moves() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let settings = by_work(&cluster).rebalance(false);
        let mut workers = Worker::many(&cluster, &settings, &[2]).await;
        let heavy = runner(&cluster, 4, 50);
        heavy.landed().await;
        workers.push(Worker::start(&cluster, settings.clone(), 2).await);
        workers
            .push(Worker::start(&cluster, settings.max_connections(NonZeroU32::new(12)), 2).await);
        let mut others = Vec::new();
        for _ in 0..5 {
            sleep(ms(5000)).await;
            others.push(runner(&cluster, 8, 1));
        }
        sleep(ms(5000)).await;
        assert_eq!((counts(&workers), heavy.moves()), (vec![4, 28, 12], 0));
    });
}

#[test]
fn a_server_that_fails_fast_or_has_no_figure_draws_no_more_than_its_share_by_count() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        cluster.set(None, "breaker", "closed").await;
        let mut workers = Worker::many(&cluster, &by_work(&cluster), &[2, 2, 0]).await;
        workers.push(Worker::start(&cluster, cluster.settings(), 1).await);
        let mut runners = Vec::new();
        for _ in 0..4 {
            runners.push(runner(&cluster, 20, 3));
            sleep(ms(10_000)).await;
        }
        sleep(QUIET).await;
        let counts = counts(&workers);
        assert!(counts[2] <= 21 && counts[3] <= 21, "{counts:?}");
    });
}

#[test]
fn a_server_that_hangs_does_not_pass_for_an_idle_one() {
    with_seeds(0..1, Network::LAN, async |cluster| {
        let workers = Worker::many(&cluster, &by_work(&cluster), &[2, 2, 2]).await;
        let _first = runner(&cluster, 30, 3);
        sleep(ms(5000)).await;
        workers[2].service_ms.store(3_600_000, Ordering::Relaxed);
        sleep(QUIET).await;
        let _second = runner(&cluster, 30, 3);
        sleep(ms(5000)).await;
        assert!(counts(&workers)[2] <= 21, "{:?}", counts(&workers));
    });
}

#[test]
fn clients_that_are_too_heavy_to_divide_evenly_are_tried_elsewhere_ever_less_often() {
    for (servers, heavy) in [(3, 1), (4, 6)] {
        with_seeds(0..1, Network { latency: ms(5), ..Network::LAN }, async move |cluster| {
            let _workers = Worker::many(&cluster, &by_work(&cluster), &vec![10; servers]).await;
            let runners = [runner(&cluster, heavy, 10), runner(&cluster, 8, 1)];
            sleep(ms(300_000)).await;
            let before = runners[0].moves();
            sleep(ms(300_000)).await;
            let after = runners[0].moves();
            assert!(before <= 4 * heavy && after <= before + 2, "{before} and then {after}");
        });
    }
}
