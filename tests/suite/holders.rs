//! `zklb locks`, and the timeouts that name a holder. `peers.rs` has the same for Curator's and kazoo's nodes.

use std::time::Instant;

use serde_json::{Value, json};
use zklb_election::Election;
use zklb_lock::{Locks, Naming};
use zklb_testkit::{Cluster, Process, eventually_eq};

async fn shown(cluster: &Cluster, path: &str) -> Value {
    cluster.zklb(&format!("locks {path} --json")).await.unwrap().parse().unwrap()
}

/// Waits until the ids of the holders and of the waiters are these.
async fn shows(cluster: &Cluster, path: &str, expected: [&[&str]; 2]) {
    eventually_eq(path, json!(expected), async || {
        let shown = shown(cluster, path).await;
        let ids = |key| {
            Value::from_iter(shown[key].as_array().unwrap().iter().map(|it| it["id"].clone()))
        };
        json!([ids("holders"), ids("waiters")])
    })
    .await;
}

async fn holders(locks: &Locks, path: &str) -> Vec<String> {
    locks.holders(path).await.unwrap().into_iter().map(|it| it.id).collect()
}

#[tokio::test]
async fn holders_are_told_from_waiters_in_every_recipe() {
    let cluster = Cluster::shared().await;
    for naming in [Naming::Curator, Naming::Kazoo] {
        // All are on one session, so that only their order tells them apart.
        let locks = cluster.locks().with_naming(naming);
        let [a, b, c, d] = ["a", "b", "c", "d"].map(|id| locks.clone().with_id(id));
        let path = &format!("/{}/{naming:?}-rw", cluster.name);
        let [first, second, writer, late] = [&a, &b, &c, &d].map(|it| it.rwlock(path).unwrap());
        let _reading = (first.read().await.unwrap(), second.read().await.unwrap());
        tokio::spawn(async move { writer.write().await });
        shows(&cluster, path, [&["a", "b"], &["c"]]).await;
        assert_eq!(holders(&locks, path).await, ["a", "b"]);
        tokio::spawn(async move { late.read().await });
        shows(&cluster, path, [&["a", "b"], &["c", "d"]]).await;

        let path = &format!("/{}/{naming:?}-semaphore", cluster.name);
        let [first, second, third, late] =
            [&a, &b, &c, &d].map(|it| it.semaphore(path, 2).unwrap());
        let _permits = (first.acquire().await.unwrap(), second.acquire().await.unwrap());
        tokio::spawn(async move { third.acquire().await });
        shows(&cluster, path, [&["a", "b"], &["c"]]).await;
        assert_eq!(holders(&locks, path).await, ["a", "b"]);
        tokio::spawn(async move { late.acquire().await });
        shows(&cluster, path, [&["a", "b"], &["c", "d"]]).await;

        let path = &format!("/{}/{naming:?}-election", cluster.name);
        let _leading = Election::new(&locks, path).unwrap().campaign("a").await.unwrap();
        assert_eq!(holders(&locks, path).await, ["a"]);
    }
}

#[tokio::test]
async fn the_commands_say_who_holds_and_since_when_in_text_that_is_safe_to_print() {
    let cluster = Cluster::shared().await;
    let path = &format!("/{}/job", cluster.name);
    let locks = cluster.locks();
    let began = Instant::now();
    let held = locks.mutex(path).unwrap().lock().await.unwrap();
    let odd = "\x1b[2J\t\n\u{9b}\u{202e}";
    let steering = ['\x1b', '\t', '\u{9b}', '\u{202e}'];
    let next = locks.clone().with_id(odd).mutex(path).unwrap();
    let next = tokio::spawn(async move { next.lock().await });
    shows(&cluster, path, [&[locks.id()], &[odd]]).await;

    let holder = &shown(&cluster, path).await["holders"][0];
    let host = zklb_net::sys::host_name();
    let pid = std::process::id();
    assert_eq!(
        json!([holder["host"], holder["pid"], holder["token"]]),
        json!([host, pid, held.token()])
    );
    let age = holder["age_ms"].as_u64().unwrap();
    assert!(age > 0 && u128::from(age) <= began.elapsed().as_millis() + 1, "{holder}");
    for flags in ["", "--json"] {
        let text = cluster.zklb(&format!("locks {path} {flags}")).await.unwrap();
        assert!(text.contains(locks.id()) && !text.contains(steering), "{text}");
    }

    let hasty = format!("lock {path} --timeout 0 -- true");
    let mut late = Process::spawn(&mut cluster.command("zklb", &hasty));
    assert_eq!(late.exit().await.code(), Some(124));
    assert!(
        late.stderr().contains(&format!("held by \"{host}:{pid}\" (queued ")),
        "{}",
        late.stderr()
    );
    drop(held);
    let _held = next.await.unwrap().unwrap();
    let said = cluster.zklb(&hasty).await.unwrap_err();
    assert!(
        said.contains("held by") && !said.contains(steering) && said.lines().count() == 1,
        "{said}"
    );

    cluster.put_record_in(&format!("/{}/leases", cluster.name), "lease-2024", json!({})).await;
    let above = cluster.zklb(&format!("locks {}/", cluster.name)).await.unwrap();
    assert_eq!(above.trim(), format!("nobody holds /{}; below it are job, leases", cluster.name));
    let unused = shown(&cluster, &format!("{path}-unused")).await;
    assert_eq!((&unused["holders"], &unused["waiters"]), (&json!([]), &json!([])));
}
