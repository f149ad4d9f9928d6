//! The lock and the election beside Curator's, on one three-node ensemble.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;
use zklb_election::Election;
use zklb_lock::Locks;
use zklb_testkit::{Cluster, Process, eventually, java};

use crate::effort::rounds;
use crate::table::Table;

const SESSIONS: usize = 8;
const SPAN: Duration = Duration::from_secs(1);
/// How long a successor waits before a hand-over. As in real use, that is too long for the fast hand-over of a busy
/// lock to apply.
const REST: Duration = Duration::from_millis(150);

pub async fn run(nodes: usize) -> Table {
    let mut table = Table::new(format!("8 sessions, {nodes}-node ZooKeeper, after warming up"));
    let cluster = Cluster::start(nodes).await;
    let mut curator = Process::spawn(java("Bench.java").args([&cluster.zk, &SESSIONS.to_string()]));
    // A session on the leader is quicker, so both sides deal theirs out to the nodes in turn.
    let sessions: Vec<_> = cluster
        .zk
        .split(',')
        .cycle()
        .take(SESSIONS)
        .map(|node| Locks::new(node).unwrap())
        .collect();

    // Warm up until the compilers of all the JVMs have settled.
    for _ in rounds(20) {
        ask(&mut curator, "hand-offs", SPAN).await;
        hand_offs(&sessions).await;
    }
    for _ in rounds(15) {
        table.add("hand-offs a second", "zklb", hand_offs(&sessions).await);
        table.add("hand-offs a second", "Curator", ask(&mut curator, "hand-offs", SPAN).await);
    }
    for _ in rounds(200) {
        ask(&mut curator, "take-over", REST / 30).await;
    }
    for _ in rounds(100) {
        table.add(
            "ms to take over after resigning",
            "zklb",
            take_over(&sessions[0], &sessions[1]).await,
        );
        table.add(
            "ms to take over after resigning",
            "Curator",
            ask(&mut curator, "take-over", REST).await,
        );
    }
    table
}

async fn ask(curator: &mut Process, what: &str, time: Duration) -> f64 {
    let answers = curator.stdout().lines().count();
    curator.write(&format!("{what} {}\n", time.as_millis()));
    sleep(time).await;
    eventually("Curator", async || curator.stdout().lines().count() > answers).await;
    curator.stdout().lines().last().unwrap().parse().unwrap()
}

async fn hand_offs(sessions: &[Locks]) -> f64 {
    let began = Instant::now();
    let contend = |locks: &Locks| {
        let mutex = locks.mutex("/bench/zklb-mutex").unwrap();
        async move {
            let mut count = 0;
            while began.elapsed() < SPAN {
                mutex.lock().await.unwrap().release().await.unwrap();
                count += 1;
            }
            count
        }
    };
    let counts = sessions.iter().map(contend).collect::<JoinSet<u32>>().join_all().await;
    f64::from(counts.iter().sum::<u32>()) / began.elapsed().as_secs_f64()
}

async fn take_over(leader: &Locks, heir: &Locks) -> f64 {
    let [leader, heir] =
        [leader, heir].map(|locks| Election::new(locks, "/bench/zklb-latch").unwrap());
    let leadership = leader.campaign("").await.unwrap();
    let heir = tokio::spawn(async move { (heir.campaign("").await.unwrap(), Instant::now()) });
    sleep(REST).await;
    let began = Instant::now();
    leadership.resign().await.unwrap();
    let (leadership, elected) = heir.await.unwrap();
    leadership.resign().await.unwrap();
    (elected - began).as_secs_f64() * 1e3
}
