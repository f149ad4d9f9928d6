//! `zklb-lock` on a three-node ensemble that misbehaves.

use std::time::Duration;

use tempfile::NamedTempFile;
use tokio::time::sleep;
use zklb_localzk::{Ensemble, Mode};
use zklb_lock::{Config, Error, Guard, Locks, Mutex};
use zklb_testkit::{Cluster, Fault, Process, Proxy, binary, eventually, in_time};

fn mutex_at(zk: &str, session_timeout: Duration) -> Mutex {
    Locks::open(Config::new(zk.parse().unwrap()).session_timeout(session_timeout))
        .mutex("/m")
        .unwrap()
}

/// The mutex `/m`, whose folder exists, by way of a proxy.
async fn through_a_proxy(cluster: &Cluster, session_seconds: u64) -> (Proxy, Mutex) {
    let proxy = Proxy::start(cluster.ensemble.nodes()[0].port());
    let mutex = mutex_at(&proxy.address(), Duration::from_secs(session_seconds));
    mutex.lock().await.unwrap().release().await.unwrap();
    (proxy, mutex)
}

/// Has a successor take the lock from `holder`, which `cut_off` isolates.
async fn stops_before_its_successor_starts(
    cluster: &Cluster,
    zk: &str,
    holder: Guard,
    cut_off: impl FnOnce(),
) {
    let heir = mutex_at(zk, Duration::from_secs(10));
    let lost = holder.lost();
    let heir = heir.lock();
    tokio::pin!(lost, heir);
    tokio::select! {
        _ = &mut heir => panic!("two holders"),
        () = cluster.has_children("/m", 2) => {}
    }
    assert!(holder.is_held());
    cut_off();
    tokio::select! {
        biased;
        _ = &mut heir => panic!("the successor started first"),
        () = in_time("the holder to stop", lost) => {}
    }
    let heir = in_time("the successor", heir).await.unwrap();
    assert!(!holder.is_held() && holder.margin().is_zero() && heir.token() > holder.token());
    heir.release().await.unwrap();
}

#[tokio::test]
async fn a_create_whose_reply_is_lost_leaves_one_node_and_takes_the_lock() {
    let cluster = Cluster::start(3).await;
    for ending in [Fault::Cut, Fault::Reset, Fault::BlackHole] {
        let (proxy, mutex) = through_a_proxy(&cluster, 6).await;
        proxy.set(Fault::LoseReplies);
        let acquiring = tokio::spawn(async move { mutex.lock().await.unwrap() });
        cluster.has_children("/m", 1).await;
        let created = cluster.children("/m").await;

        proxy.abandon(ending);
        let guard = in_time("the lock", acquiring).await.unwrap();
        assert!(guard.is_held());
        assert_eq!(cluster.children("/m").await, created, "{ending:?}");
        guard.release().await.unwrap();
        cluster.has_children("/m", 0).await;
    }
}

#[tokio::test]
async fn a_node_goes_although_the_link_is_cut_during_its_release_or_its_cancelled_create() {
    let cluster = Cluster::start(3).await;
    // The session outlasts the test, so only our own clean-up can remove the nodes.
    let (proxy, mutex) = through_a_proxy(&cluster, 60).await;
    let guard = mutex.lock().await.unwrap();
    proxy.set(Fault::LoseReplies);
    tokio::select! {
        _ = mutex.lock() => panic!("two holders"),
        () = cluster.has_children("/m", 2) => {}
    }
    proxy.set(Fault::BlackHole);
    drop(guard);
    sleep(Duration::from_millis(200)).await;
    proxy.set(Fault::Cut);
    sleep(Duration::from_millis(500)).await;
    assert_eq!(cluster.children("/m").await.len(), 2);

    proxy.set(Fault::None);
    cluster.has_children("/m", 0).await;
}

#[tokio::test]
async fn a_holder_that_is_cut_off_either_way_stops_before_its_successor_starts() {
    let cluster = Cluster::start(3).await;
    for fault in [Fault::BlackHole, Fault::LoseRequests, Fault::Cut] {
        let (proxy, mutex) = through_a_proxy(&cluster, 3).await;
        let holder = mutex.lock().await.unwrap();
        stops_before_its_successor_starts(&cluster, &cluster.zk, holder, || proxy.set(fault)).await;
    }
}

#[tokio::test]
async fn a_holder_whose_follower_is_cut_off_from_the_quorum_stops_before_its_successor_starts() {
    let mut links = Vec::new();
    let route = |from, port| {
        let proxy = Proxy::start(port);
        let port = proxy.port();
        links.push((from, proxy));
        port
    };
    let mut cluster = Cluster::on(Ensemble::start_routed(3, route).await.unwrap());
    let mut follower = 0;
    let mut leader = 0;
    for (index, node) in cluster.ensemble.nodes_mut().iter_mut().enumerate() {
        *if node.ready().await.unwrap() == Mode::Leader { &mut leader } else { &mut follower } =
            index;
    }
    let address = |index: usize| format!("127.0.0.1:{}", cluster.ensemble.nodes()[index].port());

    // The follower goes on answering reads for 2 s, which is longer than this session lives.
    let holder = mutex_at(&address(follower), Duration::from_millis(1500)).lock().await.unwrap();
    let cut_off = || {
        links
            .iter()
            .filter(|(from, _)| *from == follower)
            .for_each(|(_, link)| link.set(Fault::BlackHole))
    };
    stops_before_its_successor_starts(&cluster, &address(leader), holder, cut_off).await;
}

#[tokio::test]
async fn a_leader_change_or_a_short_blip_does_not_cost_the_lock() {
    let mut cluster = Cluster::start(3).await;
    let proxies: Vec<_> =
        cluster.ensemble.nodes().iter().map(|node| Proxy::start(node.port())).collect();
    let zk: Vec<_> = proxies.iter().map(Proxy::address).collect();
    let holder = mutex_at(&zk.join(","), Duration::from_secs(6)).lock().await.unwrap();

    cluster.kill_leader().await;
    sleep(Duration::from_secs(7)).await;
    assert!(holder.is_held());

    for fault in [Fault::BlackHole, Fault::Reset] {
        proxies.iter().for_each(|proxy| proxy.set(fault));
        sleep(Duration::from_secs(1)).await;
        proxies.iter().for_each(|proxy| proxy.set(Fault::None));
        sleep(Duration::from_secs(5)).await;
        holder.write("/proof", b"").await.unwrap();
    }
}

#[tokio::test]
async fn a_write_that_is_unanswered_when_the_lock_is_lost_is_unconfirmed() {
    let cluster = Cluster::start(3).await;
    let (proxy, mutex) = through_a_proxy(&cluster, 3).await;
    let guard = mutex.lock().await.unwrap();
    proxy.set(Fault::LoseReplies);
    assert_eq!(in_time("the write", guard.write("/data", b"")).await, Err(Error::Unconfirmed));
    assert_eq!(guard.write("/data", b"").await, Err(Error::Lost));
}

#[tokio::test]
async fn one_node_that_hangs_costs_nobody_the_lock() {
    let cluster = Cluster::start(3).await;
    let proxies: Vec<_> =
        cluster.ensemble.nodes().iter().map(|node| Proxy::start(node.port())).collect();
    let zk = proxies.iter().map(Proxy::address).collect::<Vec<_>>().join(",");
    let mut holders = Vec::new();
    for _ in 0..30 {
        holders.push(Locks::new(&zk).unwrap().rwlock("/rw").unwrap().read().await.unwrap());
    }
    sleep(Duration::from_secs(2)).await;
    proxies[0].set(Fault::BlackHole);
    sleep(Duration::from_secs(7)).await;
    assert!(holders.iter().all(Guard::is_held));
}

#[tokio::test]
async fn eight_processes_count_to_two_thousand_while_nodes_links_and_holders_fail() {
    let mut cluster = Cluster::start(3).await;
    let file = NamedTempFile::new().unwrap();
    let ports: Vec<_> = cluster.ensemble.nodes().iter().map(|node| node.port()).collect();
    let start = || {
        let links: Vec<_> = ports.iter().map(|port| Proxy::start(*port)).collect();
        let zk = links.iter().map(Proxy::address).collect::<Vec<_>>().join(",");
        (Process::spawn(binary("incrementer").arg(zk).arg(file.path()).arg("2000")), links)
    };
    let mut workers: Vec<_> = (0..8).map(|_| start()).collect();

    for round in 0..10 {
        // A worker lingers over this count, so every fault strikes while the lock is held.
        let lingering = format!("holding {}\n", round * 200 + 100);
        let mut holder = None;
        eventually("a lingering holder", async || {
            holder = workers.iter().position(|(process, _)| process.stdout().contains(&lingering));
            holder.is_some()
        })
        .await;
        let holder = holder.unwrap();
        match round % 5 {
            0 => workers[holder] = start(),
            1 => cluster.kill_leader().await,
            2 => cluster.ensemble.nodes_mut()[round % 3].kill(),
            cut => {
                let fault = if cut == 3 { Fault::BlackHole } else { Fault::LoseRequests };
                workers[holder].1.iter().for_each(|link| link.set(fault));
                // A waiter loses its session too.
                workers[(holder + 1) % 8].1.iter().for_each(|link| link.set(Fault::Reset));
                sleep(Duration::from_secs(3)).await;
                workers.iter().flat_map(|(_, links)| links).for_each(|link| link.set(Fault::None));
            }
        }
        cluster.ensemble.revive().await.unwrap();
    }
    for (process, _) in &mut workers {
        assert!(process.exit().await.success(), "{}", process.stderr());
    }

    let text = std::fs::read_to_string(file.path()).unwrap();
    let column = |n: usize| {
        text.lines().map(move |line| line.split(' ').nth(n).unwrap().parse::<u64>().unwrap())
    };
    assert!(column(0).eq(1..=2000));
    assert!(column(1).is_sorted_by(|a, b| a < b));
    cluster.has_children("/counter", 0).await;
}
