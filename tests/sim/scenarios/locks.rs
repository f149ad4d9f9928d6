//! Waiters that must not get the lock, and nodes that must not stay.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;
use zklb_election::{Config, Election, Locks};
use zklb_sim::{Cluster, Partition, eventually, eventually_eq, in_time};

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
        let (mut holder, mut waiters) = (mutex().lock().await.unwrap(), Vec::new());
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
        let (first, second) = (lock.read().await.unwrap(), lock.read().await.unwrap());
        let writer = spawn_local(async move { lock.write().await.unwrap() });
        has_children(&cluster, "/rw", 3).await;
        second.release().await.unwrap();
        sleep(QUIET).await;
        assert!(!writer.is_finished());

        drop(first);
        assert!(in_time("the writer", writer).await.unwrap().is_held());
    });
}

#[test]
fn a_node_goes_although_the_link_is_cut_during_its_release_or_its_cancelled_create() {
    on_a_lan(async |cluster| {
        let cut =
            |partition| cluster.world.partition(cluster.world.own_ip, cluster.zk.ip, partition);
        // The session outlasts the cut, so only our own clean-up can remove the nodes.
        let mutex = locks(&cluster, ms(60_000)).mutex("/m").unwrap();
        let guard = mutex.lock().await.unwrap();
        cut(Partition::Inbound);
        tokio::select! {
            _ = mutex.lock() => panic!("two holders"),
            () = has_children(&cluster, "/m", 2) => cut(Partition::Reject),
        }
        sleep(ms(2)).await;
        drop(guard);
        sleep(ms(11_000)).await;
        assert_eq!(cluster.model.peek_children("/m").len(), 2);

        cluster.world.heal(cluster.world.own_ip, cluster.zk.ip);
        sleep(ms(10_000)).await;
        assert_eq!(cluster.model.peek_children("/m").len(), 0);
    });
}

#[test]
fn across_an_outage_past_the_session_timeout_there_are_never_two_leaders_and_soon_one() {
    on_a_lan(async |cluster| {
        let terms = Rc::new(std::cell::RefCell::new(Vec::new()));
        for _ in 0..3 {
            let (election, terms) =
                (Election::new(&locks(&cluster, ms(2000)), "/e").unwrap(), terms.clone());
            spawn_local(async move {
                loop {
                    let Ok(leadership) = election.campaign("").await.map(Rc::new) else { continue };
                    terms.borrow_mut().push(Rc::downgrade(&leadership));
                    leadership.lost().await;
                }
            });
        }
        let leading = || {
            let terms = Vec::from_iter(terms.borrow().iter().filter_map(|term| term.upgrade()));
            let leading =
                Vec::from_iter(terms.iter().filter(|it| it.is_leader()).map(|it| it.term()));
            assert!(leading.len() <= 1, "{leading:?}");
            leading.first().copied()
        };
        has_children(&cluster, "/e", 3).await;
        eventually("a leader", || leading().is_some()).await;
        let before = leading();

        cluster.zk.kill();
        eventually("the lease to end", || leading().is_none()).await;
        sleep(QUIET).await;
        cluster.restart_zookeeper();
        eventually("a leader in a later term", || leading() > before).await;
        for _ in 0..2000 {
            leading();
            sleep(ms(10)).await;
        }
        has_children(&cluster, "/e", 3).await;
    });
}
