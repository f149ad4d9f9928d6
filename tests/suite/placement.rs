//! Where sessions land.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use zklb_client::{Client, ConnectError};
use zklb_localzk::free_port;
use zklb_testkit::{Cluster, Fault, Proxy, Runner, WorkServer, eventually, spread};

/// Beside other tests the landing is slow enough for the rebalancer to hide an uneven one.
#[tokio::test]
#[ignore = "it needs the machine to itself, so scripts/test runs it last"]
async fn two_thousand_sessions_from_sixteen_processes_at_once_land_evenly() {
    let cluster = Cluster::shared().await;
    let servers = cluster.servers(8).await;
    let runners: Vec<_> = (0..16).map(|_| cluster.runner(125, "--rate 0")).collect();
    for runner in &runners {
        runner.landed().await;
    }
    let counts = cluster.settles(&servers, 2000).await;
    assert!(spread(&counts) <= 8, "{counts:?}");
}

/// Beside other tests a server can answer late, and a pick then rightly passes it over.
#[tokio::test]
#[ignore = "it needs the machine to itself, so scripts/test runs it last"]
async fn sessions_from_one_process_are_level_after_every_arrival() {
    let cluster = Cluster::shared().await;
    let servers = cluster.servers(8).await;
    let client = Client::new(cluster.service());
    let mut sessions = Vec::new();
    let mut counts = [0; 8];
    for _ in 0..2000 {
        let session = client.connect().await.unwrap();
        counts[servers.iter().position(|s| Some(s.address()) == session.server()).unwrap()] += 1;
        assert!(spread(&counts) <= 1, "{counts:?}");
        sessions.push(session);
    }
    assert_eq!(cluster.settles(&servers, 2000).await, [250; 8]);
}

#[tokio::test]
async fn a_new_server_takes_the_new_sessions_until_it_is_level() {
    let cluster = Cluster::shared().await;
    let mut servers = cluster.servers_with(2, "--no-rebalance").await;
    let old = cluster.runner(100, "--rate 0");
    old.landed().await;
    assert_eq!(cluster.settles(&servers, 100).await, [50, 50]);

    servers.push(cluster.server("").await);
    let new = cluster.runner(50, "--rate 0");
    new.landed().await;
    assert_eq!(cluster.settles(&servers, 150).await, [50, 50, 50]);
}

#[tokio::test]
async fn weights_set_the_shares() {
    let cluster = Cluster::shared().await;
    let servers = [cluster.server("").await, cluster.server("--weight 3").await];
    let runner = cluster.runner(200, "--rate 0");
    runner.landed().await;
    assert_eq!(cluster.settles(&servers, 200).await, [50, 150]);
}

#[tokio::test]
async fn the_cap_is_exact_and_those_left_out_keep_trying() {
    let cluster = Cluster::shared().await;
    let mut servers = vec![cluster.server("--max-connections 50").await];
    let runners: Vec<_> = (0..4).map(|_| cluster.runner(50, "--rate 0")).collect();
    eventually("three runners to be turned away", async || {
        assert!(servers[0].count().await <= 50);
        runners.iter().filter(|runner| runner.stderr().contains("all servers full")).count() >= 3
    })
    .await;
    assert_eq!(cluster.settles(&servers, 50).await, [50]);

    let client = Client::builder(cluster.service()).connect_timeout(Duration::from_secs(1)).build();
    assert_eq!(client.connect().await.unwrap_err(), ConnectError::AllFull);

    servers.push(cluster.server("").await);
    for runner in &runners {
        runner.landed().await;
    }
    assert_eq!(cluster.settles(&servers, 200).await, [50, 150]);
}

#[tokio::test]
async fn a_server_that_answers_late_gets_no_more_than_half() {
    let cluster = Cluster::shared().await;
    let port = free_port().unwrap();
    let proxy = Proxy::start(port);
    proxy.set(Fault::Late(Duration::from_millis(500)));
    let slow = cluster.server_on(port, &format!("--advertise {}", proxy.address())).await;
    slow.logs("registered as").await;
    let prompt = cluster.server("").await;

    let runner = cluster.runner(100, "--rate 0");
    runner.landed().await;
    eventually("abandoned handshakes to end", async || {
        slow.count().await + prompt.count().await == 100
    })
    .await;
    assert!(slow.count().await <= 50);
}

#[tokio::test]
async fn a_fixed_list_balances_and_fails_over_with_no_zookeeper() {
    let busy = WorkServer::unregistered("").await;
    let idle = WorkServer::unregistered("").await;
    let direct = Runner::fixed(&busy.address().to_string(), 20, "--rate 0");
    direct.landed().await;

    let list =
        format!("{}, {},127.0.0.1:{},", busy.address(), idle.address(), free_port().unwrap());
    let runner = Runner::fixed(&list, 40, "--rate 20");
    runner.landed().await;
    busy.holds(30).await;
    idle.holds(30).await;

    drop(idle);
    runner.fails_over(30).await;
    busy.holds(60).await;
    assert!(!runner.stderr().contains("ZooKeeper"));
    runner.finish_unharmed().await;
}

/// On a `LocalSet`, a task that wakes itself would run ahead of all that are woken from another thread, and starve
/// them.
#[tokio::test]
async fn a_search_that_waits_for_its_server_does_not_wake_its_own_task() {
    struct Wakes(AtomicUsize);
    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }
    let cluster = Cluster::shared().await;
    let wakes = Arc::new(Wakes(0.into()));
    let _server = cluster.server("").await;
    let client = Client::new(cluster.service());
    let _first = client.connect().await.unwrap();

    let waker = Waker::from(wakes.clone());
    let mut search = pin!(client.connect());
    loop {
        let before = wakes.0.load(Relaxed);
        if search.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
            break;
        }
        assert_eq!(wakes.0.load(Relaxed), before);
        tokio::task::yield_now().await;
    }
}
