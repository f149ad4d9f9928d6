//! Stock Apache Curator and stock kazoo, from Debian's packages, on the other side of ZooKeeper.

use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use tokio::time::{sleep, timeout};
use zklb_election::Election;
use zklb_localzk::free_port;
use zklb_lock::{Error, Locks, Naming};
use zklb_registry::Protocol;
use zklb_testkit::{Cluster, Greeter, Process, eventually, eventually_eq, in_time, java};
use zklb_zk::{Acl, CreateMode, Permission};

/// Long enough for a contender that would not wait to show it.
const WHILE: Duration = Duration::from_millis(500);

fn curator(cluster: &Cluster) -> Process {
    Process::spawn(java("Recipes.java").arg(&cluster.zk))
}

fn kazoo(cluster: &Cluster) -> Process {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/kazoo/recipes.py");
    Process::spawn(Command::new("/usr/bin/python3").args([script, &cluster.zk]))
}

/// Our side of a recipe that the peers' drivers know by the same word. Dropping it releases.
async fn acquire(locks: &Locks, recipe: &str, path: &str) -> Result<Box<dyn Send>, Error> {
    Ok(match recipe {
        "mutex" => Box::new(locks.mutex(path)?.lock().await?),
        "read" => Box::new(locks.rwlock(path)?.read().await?),
        "write" => Box::new(locks.rwlock(path)?.write().await?),
        "semaphore" => Box::new(locks.semaphore(path, 1)?.acquire().await?),
        _ => Box::new(Election::new(locks, path)?.campaign("ours").await?),
    })
}

/// `zklb locks` tells the holder from the waiter, whichever recipe they use.
async fn shows_the_peer_ahead_of_us(cluster: &Cluster, locks: &Locks, path: &str) {
    let is_ours = |it: &Value| it["id"] == locks.id() || it["id"] == "ours";
    eventually_eq(path, [vec![false], vec![true]], async || {
        let shown = cluster.zklb(&format!("locks {path} --json")).await.unwrap();
        let shown: Value = shown.parse().unwrap();
        ["holders", "waiters"]
            .map(|key| Vec::from_iter(shown[key].as_array().unwrap().iter().map(is_ours)))
    })
    .await;
}

async fn exclude_each_other(cluster: &Cluster, peer: &mut Process, locks: &Locks) {
    let pairs = [
        ("mutex", "mutex"),
        ("write", "write"),
        ("read", "write"),
        ("write", "read"),
        ("semaphore", "semaphore"),
        ("lead", "lead"),
    ];
    for (theirs, ours) in pairs {
        let path = format!("/{theirs}-{ours}");
        let holds = |peer: &Process| peer.stdout().matches(&format!("held {path}\n")).count();

        peer.write(&format!("{theirs} {path}\n"));
        eventually("the peer to hold first", async || holds(peer) == 1).await;
        let mut waiting = Box::pin(acquire(locks, ours, &path));
        assert!(timeout(WHILE, &mut waiting).await.is_err(), "{path}: we did not wait");
        tokio::select! {
            _ = &mut waiting => panic!("{path}: we did not wait"),
            () = shows_the_peer_ahead_of_us(cluster, locks, &path) => {}
        }
        peer.write("release\n");
        let held = in_time("our turn", waiting).await.unwrap();

        peer.write(&format!("{theirs} {path}\n"));
        sleep(WHILE).await;
        assert_eq!(holds(peer), 1, "{path}: the peer did not wait");
        drop(held);
        eventually("the peer to hold second", async || holds(peer) == 2).await;
        peer.write("release\n");
    }
    peer.write("read /shared\n");
    peer.prints("held /shared").await;
    in_time("a shared read", acquire(locks, "read", "/shared")).await.unwrap();
    peer.write("release\n");
}

async fn is_reported(peer: &mut Process, locks: &Locks, pairs: &[(&str, &str)]) {
    for (theirs, ours) in pairs {
        let path = format!("/clash-{theirs}-{ours}");
        peer.write(&format!("{theirs} {path}\n"));
        peer.prints(&format!("held {path}")).await;
        let error = in_time("the error", acquire(locks, ours, &path)).await.err();
        assert!(matches!(error, Some(Error::OtherNaming { .. })), "{path}: {error:?}");
        peer.write("release\n");
    }
}

#[tokio::test]
async fn every_recipe_excludes_curators_and_other_namings_are_errors() {
    let cluster = Cluster::start(3).await;
    let mut curator = curator(&cluster);
    let locks = cluster.locks();
    exclude_each_other(&cluster, &mut curator, &locks).await;
    is_reported(&mut curator, &locks, &[("write", "mutex"), ("mutex", "read"), ("mutex", "lead")])
        .await;
    is_reported(&mut curator, &locks, &[("semaphore", "mutex"), ("mutex", "semaphore")]).await;
    let as_kazoo = locks.with_naming(Naming::Kazoo);
    is_reported(&mut curator, &as_kazoo, &[("mutex", "mutex"), ("semaphore", "semaphore")]).await;
}

#[tokio::test]
async fn every_recipe_excludes_kazoos_and_other_namings_are_errors() {
    let cluster = Cluster::start(3).await;
    let mut kazoo = kazoo(&cluster);
    let locks = cluster.locks();
    exclude_each_other(&cluster, &mut kazoo, &locks.clone().with_naming(Naming::Kazoo)).await;
    is_reported(
        &mut kazoo,
        &locks,
        &[
            ("mutex", "mutex"),
            ("lead", "lead"),
            ("semaphore", "semaphore"),
            ("semaphore", "mutex"),
            ("semaphore", "lead"),
            ("read", "write"),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_command_does_not_run_beside_kazoo_under_the_default_naming_whichever_comes_first() {
    let cluster = Cluster::shared().await;
    let mut kazoo = kazoo(&cluster);
    for (recipe, verb) in [("mutex", "lock"), ("lead", "elect")] {
        let path = format!("/{}-{verb}", cluster.name);
        let wrap = || {
            let mut zklb = cluster.command("zklb", &format!("{verb} {path} -- sh -c"));
            Process::spawn(zklb.arg("echo running; sleep 100"))
        };
        let mut first = wrap();
        first.prints("running").await;
        kazoo.write(&format!("{recipe} {path}\n"));
        assert_eq!(first.exit().await.code(), Some(123));

        let mut second = wrap();
        assert_eq!((second.exit().await.code(), second.stdout()), (Some(125), String::new()));
        assert!([first, second].iter().all(|it| it.stderr().contains("use kazoo's naming")));
        kazoo.write("release\n");
    }
}

#[tokio::test]
async fn a_semaphore_keeps_its_count_where_kazoo_does_and_each_refuses_another() {
    let cluster = Cluster::start(1).await;
    let mut kazoo = kazoo(&cluster);
    let zk = cluster.observer().await;
    let locks = cluster.locks().with_naming(Naming::Kazoo);
    let take = async |path, permits| locks.semaphore(path, permits)?.try_acquire().await;
    let stored = async |path| zk.get_data(path).await.unwrap().0;

    kazoo.write("semaphore /theirs\n");
    kazoo.prints("held /theirs").await;
    let error = take("/theirs", 5).await.err();
    assert!(
        matches!(error, Some(Error::PermitsMismatch { stored: 1, permits: 5, .. })),
        "{error:?}"
    );
    assert_eq!(cluster.children("/theirs").await.len(), 1);
    zk.set_data("/theirs", b"5\n", None).await.unwrap();
    assert!(take("/theirs", 5).await.unwrap().is_some());

    // Version 0.1.0 left the folder empty. Other data, and a folder that we may not write, stay as they are.
    let no_writing = Permission::READ | Permission::CREATE;
    for (path, rights, before, after) in [
        ("/empty", Permission::ALL, "", "2"),
        ("/noted", Permission::ALL, "imports", "imports"),
        ("/guarded", no_writing, "", ""),
    ] {
        zk.create(path, before.as_bytes(), CreateMode::Persistent).await.unwrap();
        zk.set_acl(path, &[Acl::anyone(rights)]).await.unwrap();
        assert!(take(path, 2).await.unwrap().is_some());
        assert_eq!(stored(path).await, after.as_bytes());
    }

    assert!(take("/new/ours", 5).await.unwrap().is_some());
    kazoo.write("release\nsemaphore /new/ours\n");
    kazoo.logs("Inconsistent max leases: 5, expected: 1").await;
}

#[tokio::test]
async fn mixed_candidates_have_one_leader_at_a_time_and_we_see_them_all() {
    let cluster = Cluster::start(3).await;
    let mut candidates = Vec::new();
    for place in 1..=4 {
        let ours = || {
            Process::spawn(
                cluster.command("zklb", "elect /e --id ours -- sh -c").arg("echo held; cat"),
            )
        };
        let mut candidate = if place % 2 == 0 { ours() } else { curator(&cluster) };
        candidate.write("lead /e\n");
        cluster.has_children("/e", place).await;
        candidates.push(candidate);
    }
    let observer = Election::new(&cluster.locks(), "/e").unwrap().observer();
    let values = observer.candidates().await.unwrap().into_iter().map(|candidate| candidate.value);
    assert!(values.eq([b"peer", b"ours", b"peer", b"ours"]));
    while !candidates.is_empty() {
        let mut leader = candidates.remove(0);
        leader.prints("held").await;
        sleep(WHILE).await;
        assert!(candidates.iter().all(|candidate| !candidate.stdout().contains("held")));
        leader.exit().await;
    }
}

#[tokio::test]
async fn past_the_last_sequence_number_order_is_kept_and_newcomers_get_an_error() {
    let mut cluster = Cluster::start(1).await;
    let locks = cluster.locks().with_naming(Naming::Kazoo);
    locks.mutex("/m").unwrap().lock().await.unwrap().release().await.unwrap();
    let node = &mut cluster.ensemble.nodes_mut()[0];
    node.kill();
    let mut wind =
        Process::spawn(java("Wind.java").arg(node.data_directory()).args(["/m", "2147483645"]));
    assert!(wind.exit().await.success());
    cluster.ensemble.revive().await.unwrap();

    let mutex = cluster.locks().with_naming(Naming::Kazoo).mutex("/m").unwrap();
    let holder = mutex.lock().await.unwrap();
    assert!(cluster.children("/m").await[0].ends_with("2147483645"));
    let mut last = Box::pin(mutex.lock());
    assert!(timeout(WHILE, &mut last).await.is_err());
    for _ in 0..3 {
        assert!(
            matches!(mutex.lock().await, Err(Error::SequenceExhausted { path, .. }) if path == "/m")
        );
    }
    drop(holder);
    in_time("the last in order", last).await.unwrap().release().await.unwrap();

    cluster.has_children("/m", 0).await;
    cluster.observer().await.delete("/m", None).await.unwrap();
    assert!(mutex.try_lock().await.unwrap().is_some());
}

#[tokio::test]
async fn curator_lists_our_servers_and_we_use_its_instances() {
    let cluster = Cluster::start(1).await;
    let servers = cluster.servers(2).await;
    let port = free_port().unwrap();
    let curator =
        Process::spawn(java("Discover.java").args([&cluster.zk, &cluster.name, &port.to_string()]));
    curator.prints("registered").await;
    for server in &servers {
        assert!(curator.stdout().contains(&format!("http://{} enabled=true", server.address())));
    }

    let directory = cluster.directory();
    eventually_eq("the directory", 3, async || directory.snapshot().entries().len()).await;
    let theirs = directory.snapshot().entries()[2].record.clone();
    assert_eq!(
        (theirs.address.to_string(), theirs.protocol),
        (format!("127.0.0.9:{port}"), Protocol::Tcp)
    );
    let _program = Greeter::on("127.0.0.9", port).await;
    assert_eq!(cluster.listener("").await.open(1).await[0].0, port);
}
