//! Waiters that must not get the lock.

use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;
use zklb_election::{Config, Locks};
use zklb_sim::{Cluster, eventually_eq, in_time};

use crate::{QUIET, ms, on_a_lan};

fn locks(cluster: &Cluster, session_timeout: Duration) -> Locks {
    Locks::open(
        Config::new(cluster.connect_string().parse().unwrap()).session_timeout(session_timeout),
    )
}

async fn has_children(cluster: &Cluster, path: &str, count: usize) {
    eventually_eq(path, count, || cluster.model.peek_children(path).len()).await;
}

#[test]
fn no_waiter_gets_a_mutex_before_its_turn() {
    on_a_lan(async |cluster| {
        let mutex = || locks(&cluster, ms(6000)).mutex("/m").unwrap();
        let mut holder = mutex().lock().await.unwrap();
        let mut waiters = Vec::new();
        for place in 2..=6 {
            let mutex = mutex();
            waiters.push(spawn_local(async move { mutex.lock().await.unwrap() }));
            has_children(&cluster, "/m", place).await;
        }
        while !waiters.is_empty() {
            sleep(QUIET).await;
            assert!(!waiters.iter().any(|waiter| waiter.is_finished()));
            holder.release().await.unwrap();
            holder = in_time("the next in line", waiters.remove(0)).await.unwrap();
        }
    });
}

#[test]
fn a_writer_waits_for_the_last_reader() {
    on_a_lan(async |cluster| {
        let lock = locks(&cluster, ms(6000)).rwlock("/rw").unwrap();
        let first = lock.read().await.unwrap();
        let second = lock.read().await.unwrap();
        let writer = spawn_local(async move { lock.write().await.unwrap() });
        has_children(&cluster, "/rw", 3).await;
        second.release().await.unwrap();
        sleep(QUIET).await;
        assert!(!writer.is_finished());

        drop(first);
        assert!(in_time("the writer", writer).await.unwrap().is_held());
    });
}
