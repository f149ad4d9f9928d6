//! `zklb-election`, and active/standby servers.

use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::sync::mpsc;
use tokio::time::sleep;
use zklb_client::Client;
use zklb_election::{Config, Election, Locks, Observer};
use zklb_localzk::{Node, free_port};
use zklb_server::{Bytes, Request, Server, Session};
use zklb_testkit::{
    Cluster, Fault, Proxy, Signal, WorkServer, eventually, hello, in_time, shake_hands,
};
use zklb_wire::{Ask, Frame, Reason};

#[tokio::test]
async fn candidates_lead_in_order_with_growing_terms_and_an_observer_follows() {
    let cluster = Cluster::start(3).await;
    let observer = Observer::open(Config::new(cluster.zk.parse().unwrap()), "/e").unwrap();
    let mut leaders = observer.leaders();
    let mut next_leader = async || in_time("a leader", leaders.try_next()).await.unwrap().unwrap();
    assert_eq!(next_leader().await, None);

    let election = || Election::new(&cluster.locks(), "/e").unwrap();
    let mut leadership = election().campaign("a").await.unwrap();
    let mut waiting = Vec::new();
    for (place, value) in [(2, "b"), (3, "withdraws"), (4, "c")] {
        let election = election();
        waiting.push(tokio::spawn(async move { election.campaign(value).await.unwrap() }));
        cluster.has_children("/e", place).await;
    }
    waiting.remove(1).abort();
    assert!(
        election().campaign_timeout("late", Duration::from_millis(100)).await.unwrap().is_none()
    );
    let values =
        async || Vec::from_iter(observer.candidates().await.unwrap().into_iter().map(|c| c.value));
    zklb_testkit::eventually_eq("the candidates", [b"a", b"b", b"c"], values).await;
    assert_eq!(next_leader().await.unwrap().value, b"a");

    for (heir, value) in waiting.into_iter().zip([b"b", b"c"]) {
        let term = leadership.term();
        leadership.resign().await.unwrap();
        leadership = in_time("the heir", heir).await.unwrap();
        let seen = next_leader().await.unwrap();
        assert!(leadership.is_leader() && leadership.term() > term);
        assert_eq!((&seen.value[..], seen.term), (&value[..], leadership.term()));
    }
    drop(leadership);
    assert_eq!(next_leader().await, None);
}

#[tokio::test]
async fn across_an_outage_past_the_session_timeout_there_are_never_two_leaders_and_soon_one() {
    let mut cluster = Cluster::start(3).await;
    let config = Config::new(cluster.zk.parse().unwrap()).session_timeout(Duration::from_secs(2));
    let (won, mut wins) = mpsc::unbounded_channel();
    for _ in 0..3 {
        let election = Election::new(&Locks::open(config.clone()), "/e").unwrap();
        let won = won.clone();
        tokio::spawn(async move {
            loop {
                let Ok(leadership) = election.campaign("").await else { continue };
                let leadership = std::sync::Arc::new(leadership);
                won.send(std::sync::Arc::downgrade(&leadership)).unwrap();
                leadership.lost().await;
            }
        });
    }
    let mut terms = Vec::new();
    let mut leading = || {
        terms.extend(std::iter::from_fn(|| wins.try_recv().ok()));
        let leading =
            terms.iter().filter_map(|term| term.upgrade()).filter(|term| term.is_leader());
        let leading: Vec<_> = leading.map(|leadership| leadership.term()).collect();
        assert!(leading.len() <= 1, "{leading:?}");
        leading.first().copied()
    };
    cluster.has_children("/e", 3).await;
    eventually("a leader", async || leading().is_some()).await;
    let before = leading();

    cluster.ensemble.nodes_mut().iter_mut().for_each(Node::kill);
    eventually("the lease to end", async || leading().is_none()).await;
    sleep(Duration::from_secs(5)).await;
    cluster.ensemble.nodes_mut().iter_mut().for_each(|node| node.spawn().unwrap());
    eventually("a leader in a later term", async || leading() > before).await;
    for _ in 0..300 {
        leading();
        sleep(Duration::from_millis(10)).await;
    }
    cluster.has_children("/e", 3).await;
}

/// A leader and a standby.
async fn pair(cluster: &Cluster, leader_flags: &str) -> (WorkServer, WorkServer) {
    let leader = cluster.server(&format!("--ha {leader_flags}")).await;
    let standby = cluster.server_on(free_port().unwrap(), "--ha").await;
    cluster.has_children(&format!("/zklb/{}/leader", cluster.name), 2).await;
    (leader, standby)
}

async fn refuses_as_standby(server: &WorkServer) -> bool {
    let (_, answer) = shake_hands(server.port, hello(Ask::ANY_LOAD, Duration::from_secs(1))).await;
    matches!(answer, Frame::Refusal { reason: Reason::NotLeader, .. })
}

#[tokio::test]
async fn only_the_elected_server_registers_and_clients_follow_each_take_over() {
    let mut cluster = Cluster::start(3).await;
    cluster.session_timeout = "3s";
    let (first, mut second) = pair(&cluster, "").await;
    let runner = cluster.runner(10, "--rate 10");
    runner.landed().await;
    assert!(refuses_as_standby(&second).await);
    cluster.settles(std::slice::from_ref(&first), 10).await;

    drop(first);
    cluster.settles(std::slice::from_ref(&second), 10).await;

    let third = cluster.server_on(free_port().unwrap(), "--ha").await;
    second.signal(Signal::TERM);
    assert!(second.exit().await.success());
    cluster.settles(&[third], 10).await;
    let summary = runner.finish().await;
    assert!(summary["failovers"] == 10 && summary["moves"] == 10, "{summary}");
}

#[tokio::test]
async fn a_leader_that_loses_its_lease_stops_serving_before_the_standby_starts() {
    let cluster = Cluster::start(3).await;
    let proxy = Proxy::start(cluster.ensemble.nodes()[0].port());
    let (old, new) =
        pair(&cluster, &format!("--zk {} --session-timeout 3s", proxy.address())).await;
    let runner = cluster.runner(10, "--rate 10");
    runner.landed().await;

    proxy.set(Fault::BlackHole);
    eventually("the standby to admit", async || !refuses_as_standby(&new).await).await;
    assert!(old.count().await == 0 && refuses_as_standby(&old).await);
    proxy.set(Fault::None);
    cluster.has_children(&format!("/zklb/{}/leader", cluster.name), 2).await;
    cluster.settles(std::slice::from_ref(&new), 10).await;
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn a_leader_resumed_after_its_timeout_answers_nothing_that_waited_for_it() {
    let cluster = Cluster::start(3).await;
    let (old, new) = pair(&cluster, "--session-timeout 3s").await;
    let (mut link, welcome) =
        shake_hands(old.port, hello(Ask::ANY_LOAD, Duration::from_secs(60))).await;
    assert!(matches!(welcome, Frame::Welcome { .. }));

    old.signal(Signal::STOP);
    new.logs("leading").await;
    link.send(Frame::Request {
        id: 1,
        timeout: None,
        metadata: Default::default(),
        payload: "stale".into(),
    })
    .await
    .unwrap();
    let (refused, ()) = tokio::join!(refuses_as_standby(&old), async {
        sleep(Duration::from_millis(100)).await;
        old.signal(Signal::CONT);
    });
    assert!(refused && in_time("the session's end", link.recv()).await.is_err());
}

#[tokio::test]
async fn a_handler_sees_its_servers_term() {
    let cluster = Cluster::chrooted().await;
    let server = Server::builder().register(cluster.service()).ha(true).bind(0).await.unwrap();
    let tell = |session: Session| {
        let term = Bytes::from(format!("{:?}", session.term()));
        move |_: Request| std::future::ready(Ok(term.clone()))
    };
    tokio::spawn(server.serve(tell, std::future::pending()));
    let told = Client::new(cluster.service()).connect().await.unwrap().call("").await.unwrap();

    let election = Election::new(
        &cluster.locks(),
        &zklb_registry::Registry::open(cluster.service()).election_path(),
    )
    .unwrap();
    assert_eq!(told, format!("Some({})", election.observer().candidates().await.unwrap()[0].term));
}

#[tokio::test]
async fn services_of_one_name_under_different_registry_paths_each_have_a_leader() {
    let cluster = Cluster::chrooted().await;
    let default = cluster.server("--ha").await;
    let staging = cluster.server("--ha --registry-path /staging").await;
    assert!(!refuses_as_standby(&default).await && !refuses_as_standby(&staging).await);
}
