//! `zklb-lock` on a healthy ensemble.

use std::future::poll_fn;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_lock::{Config, Error, Locks};
use zklb_testkit::{Cluster, eventually, in_time};
use zklb_zk::{Acl, Permission};

const MOMENT: Duration = Duration::from_millis(200);

#[tokio::test]
async fn a_mutex_is_granted_in_order_with_rising_tokens_and_a_release_wakes_one_waiter() {
    let cluster = Cluster::start(1).await;
    let mut holder = cluster.locks().mutex("/m").unwrap().lock().await.unwrap();
    let mut waiters = Vec::new();
    for place in 2..=6 {
        let mutex = cluster.locks().mutex("/m").unwrap();
        waiters.push(tokio::spawn(async move { mutex.lock().await.unwrap() }));
        cluster.has_children("/m", place).await;
    }
    for waiter in waiters {
        // By then the holder watches its own node too.
        sleep(MOMENT).await;
        let token = holder.token();
        holder.release().await.unwrap();
        holder = in_time("the next in line", waiter).await.unwrap();
        assert!(holder.is_held() && holder.token() > token);
    }
    // ZooKeeper's own count of the watches that one event has fired: the holder's on its own node,
    // and one of the five waiters'.
    assert_eq!(cluster.metric("zk_max_node_deleted_watch_count").await, 2);
    assert_eq!(cluster.metric("zk_sum_node_children_watch_count").await, 0);
}

#[tokio::test]
async fn try_and_timeout_give_up_and_leave_nothing_and_a_drop_releases() {
    let cluster = Cluster::start(1).await;
    let locks = cluster.locks().with_id("one");
    let zk = cluster.observer().await;
    let mutex = locks.mutex("m/").unwrap();
    let guard = mutex.try_lock().await.unwrap().unwrap();
    assert_eq!(
        zk.get_data(&format!("/m/{}", cluster.children("/m").await[0])).await.unwrap().0,
        b"one"
    );
    // Neither of these is a contender.
    zk.mkdir("/m/锁").await.unwrap();
    let _nested = locks.mutex("/m/nested").unwrap().lock().await.unwrap();

    assert!(mutex.try_lock().await.unwrap().is_none());
    assert!(mutex.lock_timeout(MOMENT).await.unwrap().is_none());
    drop(guard);
    drop(mutex.try_lock().await.unwrap().unwrap());
    cluster.has_children("/m", 2).await;
}

#[tokio::test]
async fn readers_share_and_a_waiting_writer_holds_later_readers_back() {
    let cluster = Cluster::chrooted().await;
    let lock = cluster.locks().rwlock("/rw").unwrap();
    let first = lock.read().await.unwrap();
    let second = lock.try_read().await.unwrap().unwrap();
    assert!(lock.try_write().await.unwrap().is_none());
    assert!(cluster.locks().mutex("/rw").unwrap().try_lock().await.unwrap().is_none());
    cluster.has_children("/rw", 2).await;

    let writer = tokio::spawn({
        let lock = lock.clone();
        async move { lock.write().await.unwrap() }
    });
    cluster.has_children("/rw", 3).await;
    assert!(lock.read_timeout(MOMENT).await.unwrap().is_none());
    second.release().await.unwrap();

    drop(first);
    let writer = in_time("the writer", writer).await.unwrap();
    assert!(lock.try_read().await.unwrap().is_none());
    drop(writer);
    assert!(lock.try_read().await.unwrap().is_some());
}

#[tokio::test]
async fn a_semaphore_admits_exactly_its_permits() {
    let cluster = Cluster::chrooted().await;
    let semaphores = [(); 8].map(|()| cluster.locks().semaphore("/s", 3).unwrap());
    let tries = join_all(semaphores.iter().map(|semaphore| semaphore.try_acquire())).await;
    assert_eq!(tries.iter().filter(|outcome| outcome.as_ref().unwrap().is_some()).count(), 3);
    assert!(semaphores[0].acquire_timeout(MOMENT).await.unwrap().is_none());
    drop(tries);

    let inside = &AtomicUsize::new(0);
    let most = &AtomicUsize::new(0);
    let contend = semaphores.iter().map(|semaphore| async move {
        for _ in 0..5 {
            let _permit = semaphore.acquire().await.unwrap();
            most.fetch_max(inside.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
            sleep(MOMENT / 2).await;
            inside.fetch_sub(1, Ordering::SeqCst);
        }
    });
    in_time("the contenders", join_all(contend)).await;
    assert_eq!(most.load(Ordering::SeqCst), 3);
    cluster.has_children("/s/leases", 0).await;
    cluster.has_children("/s/locks", 0).await;
}

/// Drops `future` after `polls` polls. Returns false if it completed, or came to rest, before that.
async fn interrupt(future: impl Future, polls: usize) -> bool {
    let mut future = Box::pin(future);
    let mut left = polls;
    let run = poll_fn(|cx| {
        left -= 1;
        match future.as_mut().poll(cx) {
            Poll::Pending if left > 0 => Poll::Pending,
            outcome => Poll::Ready(outcome.is_pending()),
        }
    });
    tokio::select! {
        biased;
        () = sleep(MOMENT * 5) => false,
        interrupted = run => interrupted,
    }
}

#[tokio::test]
async fn dropping_an_acquisition_at_any_await_leaves_no_node_and_the_next_waiter_gets_it() {
    let cluster = Cluster::start(3).await;
    let ours = cluster.locks();
    let theirs = cluster.locks();
    for contended in [false, true] {
        for polls in 1.. {
            // New paths each time, so that making the folders is interrupted too.
            let m = format!("/m/{contended}/{polls}");
            let s = format!("/s/{contended}/{polls}");
            let mutex = theirs.mutex(&m).unwrap();
            let semaphore = theirs.semaphore(&s, 1).unwrap();
            let held = match contended {
                true => Some((mutex.lock().await.unwrap(), semaphore.acquire().await.unwrap())),
                false => None,
            };
            let more = interrupt(ours.mutex(&m).unwrap().lock(), polls).await
                | interrupt(ours.semaphore(&s, 1).unwrap().acquire(), polls).await;

            drop(held);
            drop(in_time("the mutex", mutex.lock()).await.unwrap());
            drop(in_time("the permit", semaphore.acquire()).await.unwrap());
            for folder in [m, format!("{s}/locks"), format!("{s}/leases")] {
                cluster.has_children(&folder, 0).await;
            }
            if !more {
                assert!(polls > 5, "only {polls} await points were tried");
                break;
            }
        }
    }
}

#[tokio::test]
async fn a_fenced_write_succeeds_only_while_the_lock_is_held() {
    let cluster = Cluster::start(1).await;
    let locks = cluster.locks();
    let zk = cluster.observer().await;
    let mutex = locks.mutex("/m").unwrap();
    let guard = mutex.lock().await.unwrap();
    guard.write("/data", b"created").await.unwrap();
    guard.write("/data", b"set").await.unwrap();
    assert!(matches!(guard.write("/data", &[0; 1 << 20]).await, Err(Error::Invalid(_))));
    assert!(matches!(guard.write("/no/parent", b"").await, Err(Error::Refused { .. })));

    // The holder's write may leave before it has heard of this deletion, or just after.
    let broken = zk.delete(&format!("/m/{}", cluster.children("/m").await[0]), None);
    broken.await.unwrap();
    assert_eq!(guard.write("/data", b"stale").await, Err(Error::Lost));
    assert_eq!(zk.get_data("/data").await.unwrap().0, b"set");
    in_time("the holder to notice", guard.lost()).await;
    assert!(!guard.is_held() && guard.margin().is_zero());
}

#[tokio::test]
async fn closing_loses_the_guards_fails_the_waiters_and_frees_the_lock() {
    let cluster = Cluster::chrooted().await;
    let locks = cluster.locks();
    let mutex = locks.mutex("/m").unwrap();
    let guard = mutex.lock().await.unwrap();
    let waiter = tokio::spawn(async move { mutex.lock().await.map(drop) });
    cluster.has_children("/m", 2).await;

    locks.close().await;
    assert!(!guard.is_held());
    assert_eq!(in_time("the waiter", waiter).await.unwrap(), Err(Error::Closed));
    assert!(cluster.children("/m").await.is_empty());
}

#[tokio::test]
async fn a_bad_path_a_missing_permission_and_a_missing_ensemble_are_typed_errors() {
    let cluster = Cluster::start(1).await;
    let locks = cluster.locks();
    let zk = cluster.observer().await;
    assert!(matches!(locks.mutex("/a/../b"), Err(Error::Parse(_))));
    assert!(matches!(locks.mutex("/"), Err(Error::Invalid(_))));
    assert!(matches!(locks.semaphore("/s", 0), Err(Error::Invalid(_))));

    zk.mkdir("/closed").await.unwrap();
    zk.set_acl("/closed", &[Acl::anyone(Permission::READ)]).await.unwrap();
    for path in ["/closed", "/closed/below"] {
        let error = locks.mutex(path).unwrap().lock().await.unwrap_err();
        assert!(matches!(&error, Error::Denied { path: denied, .. } if denied == path), "{error}");
        assert!(
            error.to_string().ends_with("permission is denied, and no user and password are set")
        );
    }

    let nowhere = Config::new(format!("127.0.0.1:{}", free_port().unwrap()).parse().unwrap());
    let mutex = Locks::open(nowhere.session_timeout(MOMENT)).mutex("/m").unwrap();
    assert!(matches!(mutex.lock().await, Err(Error::Unreachable { .. })));
    assert!(matches!(mutex.try_lock().await, Err(Error::Unreachable { .. })));
}

#[tokio::test]
async fn under_contention_with_waiters_that_give_up_there_is_still_one_holder() {
    let cluster = Cluster::start(3).await;
    let writers = &AtomicUsize::new(0);
    let readers = &AtomicUsize::new(0);
    let last_token = &AtomicUsize::new(0);
    let contend = (0..8).map(|seed| {
        let lock = cluster.locks().rwlock("/rw").unwrap();
        let mut rng = fastrand::Rng::with_seed(seed);
        async move {
            let mut held = 0;
            let mut gave_up = 0;
            while held < 40 {
                // The timeout doubles after each failure, because on a slow machine no fixed one would reach the front
                // of the queue.
                let patience = Duration::from_millis(rng.u64(..60 << gave_up));
                let reads = rng.u8(..4) == 0;
                let guard = if reads {
                    in_time("a turn to read", lock.read_timeout(patience)).await
                } else {
                    in_time("a turn to write", lock.write_timeout(patience)).await
                };
                let Some(guard) = guard.unwrap() else {
                    gave_up += 1;
                    continue;
                };
                assert_eq!(writers.load(Ordering::SeqCst), 0);
                assert!(reads || readers.load(Ordering::SeqCst) == 0);
                let token = guard.token() as usize;
                assert!(last_token.fetch_max(token, Ordering::SeqCst) < token || reads);

                let inside = if reads { readers } else { writers };
                inside.fetch_add(1, Ordering::SeqCst);
                sleep(Duration::from_millis(rng.u64(..5))).await;
                inside.fetch_sub(1, Ordering::SeqCst);
                held += 1;
                gave_up = 0;
            }
        }
    });
    // The deadline is on each turn, since all 320 together can outlast one on a busy machine.
    join_all(contend).await;
    cluster.has_children("/rw", 0).await;
}

#[tokio::test]
async fn only_the_permissions_that_a_lock_needs_matter_and_a_refusal_leaves_no_node() {
    let cluster = Cluster::start(1).await;
    let locks = cluster.locks();
    let zk = cluster.observer().await;
    zk.mkdir("/corp/locks").await.unwrap();
    zk.set_acl("/corp", &[Acl::anyone(Permission::READ)]).await.unwrap();
    assert!(locks.mutex("/corp/locks/job").unwrap().try_lock().await.unwrap().is_some());

    let blind = [Acl::anyone(Permission::CREATE | Permission::DELETE)];
    zk.mkdir("/blind").await.unwrap();
    zk.set_acl("/blind", &blind).await.unwrap();
    assert!(matches!(locks.mutex("/blind").unwrap().lock().await, Err(Error::Denied { .. })));
    // Only an empty folder can be deleted.
    eventually("the node to go", async || zk.delete("/blind", None).await.is_ok()).await;
}
