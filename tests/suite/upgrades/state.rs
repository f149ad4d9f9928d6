//! What carries over besides bytes: counts, caps and orders. TLS streams and a leader's term do not.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::{Cluster, Greeter, Pki, Upgradable, eventually_eq, greeted, in_time};

use super::{assert_record_held, publishes, watch_record};
use crate::streams::{echoes, is_reset};

/// Starts a forwarder to `program`, and waits for its record. Returns it with its port.
async fn forwarder<'a>(
    cluster: &'a Cluster,
    program: &Greeter,
    flags: &str,
) -> (Upgradable<'a>, u16) {
    let port = free_port().unwrap();
    let flags = format!("--forward {} --port {port} --check-timeout 1m {flags}", program.port);
    let forwarder = Upgradable::start(cluster, "work-server", &flags).await;
    publishes(cluster, port, 0).await;
    (forwarder, port)
}

/// Starts a listener, and returns it with its port.
async fn listener<'a>(cluster: &'a Cluster, flags: &str) -> (Upgradable<'a>, u16) {
    let port = free_port().unwrap();
    let flags = format!("--listen {port} --connect-timeout 1m {flags}");
    (Upgradable::start(cluster, "client-runner", &flags).await, port)
}

#[tokio::test]
async fn a_cap_stays_exact_and_a_connection_that_waits_for_room_keeps_waiting() {
    const CAP: u32 = 40;
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let (mut forwarder, port) =
        forwarder(&cluster, &program, &format!("--max-connections {CAP}")).await;
    let (mut listener, front) = listener(&cluster, "").await;

    // The cap is reached while upgrades go on.
    let mut arriving = JoinSet::new();
    for number in 0..CAP + 3 {
        arriving.spawn(async move {
            sleep(Duration::from_millis(10) * number).await;
            greeted(front).await.unwrap().1
        });
    }
    while program.count() < CAP {
        forwarder.upgrade().await;
    }
    let mut streams = Vec::new();
    while streams.len() < CAP as usize {
        streams.push(arriving.join_next().await.unwrap().unwrap());
    }
    listener.logs("all servers full").await;
    assert_eq!(forwarder.upgrade().await, CAP);
    let mut old_listener = listener.replace().await;

    for waiting in [3, 2, 1] {
        publishes(&cluster, port, CAP).await;
        program.holds(CAP).await;
        assert!(arriving.try_join_next().is_none() && arriving.len() == waiting);
        streams.remove(0);
        streams.push(arriving.join_next().await.unwrap().unwrap());
    }
    assert!(old_listener.exit().await.success());
    for stream in &mut streams {
        echoes(stream).await;
    }
}

#[tokio::test]
async fn tls_streams_stay_with_the_old_process_and_in_the_count_until_they_end() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let program = Greeter::start().await;
    let flags = format!("--max-connections 3 {}", pki.mutual("server"));
    let (mut forwarder, port) = forwarder(&cluster, &program, &flags).await;
    let (mut listener, front) = listener(&cluster, &pki.mutual("client")).await;

    // Each generation is left with one stream.
    let mut generations = Vec::new();
    for count in [1, 2] {
        let (_, stream) = greeted(front).await.unwrap();
        publishes(&cluster, port, count).await;
        let record = watch_record(&cluster, count).await;
        generations.push((stream, [forwarder.replace().await, listener.replace().await]));
        assert_record_held(record).await;
    }
    let _third = greeted(front).await.unwrap();
    publishes(&cluster, port, 3).await;
    let fourth = tokio::spawn(greeted(front));
    listener.logs("all servers full").await;
    assert_eq!(program.count(), 3);

    for (mut stream, old) in generations {
        echoes(&mut stream).await;
        drop(stream);
        for mut old in old {
            assert!(old.exit().await.success());
        }
    }
    let _fourth = in_time("room for the fourth", fourth).await.unwrap().unwrap();
    program.holds(2).await;
    publishes(&cluster, port, 2).await;
}

#[tokio::test]
async fn a_leader_resigns_and_resets_its_streams_and_its_successor_stands_by() {
    let cluster = Cluster::shared().await;
    let programs = Greeter::many(2).await;
    let (mut leader, port) = forwarder(&cluster, &programs[0], "--ha").await;
    let flags = format!("--forward {} --ha", programs[1].port);
    let standby = cluster.server_on(free_port().unwrap(), &flags).await;
    standby.logs("standing by").await;
    let listener = cluster.listener("--connect-timeout 1m").await;
    let (_, mut stream) = greeted(listener.port).await.unwrap();

    assert!(leader.replace().await.exit().await.success());
    is_reset(&mut stream).await;
    leader.logs("standing by").await;
    publishes(&cluster, standby.port, 0).await;
    assert_eq!(greeted(listener.port).await.unwrap().0, programs[1].port);

    standby.signal(zklb_testkit::Signal::TERM);
    publishes(&cluster, port, 0).await;
    assert_eq!(greeted(listener.port).await.unwrap().0, programs[0].port);
}

#[tokio::test]
async fn a_drain_order_carries_over_and_can_be_taken_back() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let (mut forwarder, port) = forwarder(&cluster, &program, "").await;
    let listener = cluster.listener("--connect-timeout 1m").await;
    let (_, mut stream) = greeted(listener.port).await.unwrap();
    let state = async || cluster.records().await[0].0["zklb"]["state"].clone();
    cluster.zklb(&format!("drain 127.0.0.1:{port} --force")).await.unwrap();
    eventually_eq("the state", "draining", state).await;

    let (before, _) = cluster.records().await.remove(0);
    let newcomer = tokio::spawn(greeted(listener.port));
    assert_eq!(forwarder.upgrade().await, 1);
    let (after, _) = cluster.records().await.remove(0);
    assert_eq!((&after["id"], &after["zklb"]["state"]), (&before["id"], &"draining".into()));
    echoes(&mut stream).await;
    assert!(!newcomer.is_finished() && program.count() == 1);

    cluster.zklb(&format!("undrain 127.0.0.1:{port}")).await.unwrap();
    newcomer.await.unwrap().unwrap();
}

#[tokio::test]
async fn an_observers_record_never_lapses() {
    let cluster = Cluster::shared().await;
    let program = Greeter::start().await;
    let _direct = greeted(program.port).await.unwrap();
    let flags = format!("--observe {} --check-timeout 1m", program.port);
    let mut observer = Upgradable::start(&cluster, "work-server", &flags).await;
    publishes(&cluster, program.port, 1).await;

    let record = watch_record(&cluster, 1).await;
    for _ in 0..2 {
        assert_eq!(observer.upgrade().await, 0);
    }
    let _another = greeted(program.port).await.unwrap();
    publishes(&cluster, program.port, 2).await;
    assert_record_held(record).await;
}
