//! Policies and zones, on real servers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use zklb_client::{Address, Client, Connector, Policy, Session};
use zklb_server::{Request, Server};
use zklb_testkit::{
    Behaviour, Cluster, EchoServer, Greeter, Process, Signal, TestServer, addresses, counts,
    eventually, eventually_eq, spread,
};

async fn open(client: &Client, keys: std::ops::Range<u32>) -> Vec<Session> {
    let connect = async |key: u32| client.with_key(key.to_string()).connect().await;
    try_join_all(keys.map(connect)).await.unwrap()
}

#[tokio::test]
async fn round_robin_follows_weights_and_is_rebalanced_once_the_policy_changes() {
    let cluster = Cluster::shared().await;
    let mut servers = vec![cluster.server("").await, cluster.server("--weight 3").await];
    let runner = cluster.runner(80, "--policy round-robin --no-retry");
    assert_eq!(cluster.settles(&servers, 80).await, [20, 60]);

    servers.push(cluster.server("--weight 4").await);
    cluster.zklb("config set policy=least_conn").await.unwrap();
    eventually("its share", async || servers[2].count().await >= 38).await;
    runner.finish_unharmed().await;
}

#[tokio::test]
async fn clients_agree_on_each_key_through_a_join_and_a_leave_and_its_requests_stay_in_order() {
    let cluster = Cluster::shared().await;
    let last_ids = Arc::new(Mutex::new(HashMap::new()));
    let start = async || {
        let last_ids = last_ids.clone();
        let new_handler = move |session: zklb_server::Session| {
            let last_ids = last_ids.clone();
            move |request: Request| {
                let last = last_ids.lock().unwrap().insert(session.id(), request.id());
                let is_next = last.unwrap_or(0) + 1 == request.id();
                async move { if is_next { Ok("".into()) } else { Err("out of order".into()) } }
            }
        };
        TestServer::with(Server::builder().register(cluster.service()), new_handler).await
    };
    let client = || Client::builder(cluster.service()).policy(Policy::Hash).build();
    let homes = |sessions: &[Session]| Vec::from_iter(sessions.iter().map(Session::server));
    let servers = [start().await, start().await, start().await];
    eventually_eq("the records", 3, async || cluster.records().await.len()).await;
    let sessions = open(&client(), 0..100).await;
    let come_to = async |expected: &[Option<Address>]| {
        eventually_eq("the keys' servers", expected, async || {
            let calls = sessions.iter().flat_map(|session| [session.call(""), session.call("")]);
            try_join_all(calls).await.unwrap();
            homes(&sessions)
        })
        .await;
    };
    let among = async |servers: &[&TestServer]| {
        let servers = Vec::from_iter(servers.iter().map(|server| server.address.clone()));
        homes(&open(&Client::builder(servers).policy(Policy::Hash).build(), 0..100).await)
    };
    let before = among(&servers.each_ref()).await;
    come_to(&before).await;

    let fourth = start().await;
    let after = among(&[&servers[0], &servers[1], &servers[2], &fourth]).await;
    come_to(&after).await;
    let moved = Vec::from_iter(before.iter().zip(&after).filter(|(old, new)| old != new));
    assert!((5..50).contains(&moved.len()));
    assert!(moved.iter().all(|(_, new)| new.as_ref() == Some(&fourth.address)));

    fourth.stop.cancel();
    come_to(&before).await;
}

#[tokio::test]
async fn the_bound_holds_when_several_processes_bring_one_key() {
    let cluster = Cluster::shared().await;
    let servers = cluster.servers(4).await;
    let flags = "--policy hash --hash-bound 125% --key hot --rate 0";
    let _runners = [(); 4].map(|()| cluster.runner(100, flags));
    let counts = cluster.settles(&servers, 400).await;
    assert!(counts.iter().all(|count| *count <= 125) && spread(&counts) > 50, "{counts:?}");
}

#[tokio::test]
async fn response_time_spares_a_slow_server() {
    let servers = EchoServer::several(2, Server::builder()).await;
    servers[0].set_behaviour(Behaviour::Slow(Duration::from_millis(500)));
    let client = Client::builder(addresses(&servers)).policy(Policy::ResponseTime).build();
    let open = async |count| try_join_all((0..count).map(|_| client.connect())).await.unwrap();
    let scouts = open(200).await;
    join_all(scouts.into_iter().map(async |session| session.call("").await.unwrap())).await;
    eventually_eq("the scouts to leave", [0, 0], async || counts(&servers).await).await;

    let _sessions = open(100).await;
    assert!(servers[0].count().await < 30);
}

#[tokio::test]
async fn a_key_is_an_error_unless_the_builder_or_a_live_setting_hashes_it() {
    let cluster = Cluster::shared().await;
    let _server = cluster.server("").await;
    let connect = async || Client::new(cluster.service()).with_key("room-7").connect().await;
    let error = connect().await.unwrap_err().to_string();
    assert!(error.contains(r#"a key needs the policy "hash""#), "{error}");
    for flags in ["--key room-7", "--key room-7 --sessions 2"] {
        let mut runner = Process::spawn(&mut cluster.command("client-runner", flags));
        assert_eq!(runner.exit().await.code(), Some(1));
        assert!(runner.stderr().contains(&error), "{flags}");
    }

    let program = Greeter::start().await;
    let connector = Connector::new(vec![format!("127.0.0.1:{}", program.port).parse().unwrap()]);
    assert_eq!(connector.with_key("room-7").connect().await.unwrap_err().to_string(), error);

    cluster.zklb("config set policy=hash").await.unwrap();
    connect().await.unwrap();
}

#[tokio::test]
async fn an_application_brings_its_own_policy() {
    let servers = EchoServer::several(3, Server::builder()).await;
    let pinned = Policy::custom(|key, server| (server.address().as_bytes() == key).then_some(0.0));
    let client = Client::builder(addresses(&servers)).policy(pinned).build();
    for server in addresses(&servers) {
        let session = client.with_key(server.to_string()).connect().await.unwrap();
        assert_eq!(session.server(), Some(server));
    }
}

#[tokio::test]
async fn a_zone_is_preferred_spilled_from_returned_to_and_levelled_within() {
    let cluster = Cluster::shared().await;
    let abroad = cluster.server("--zone b").await;
    let _locals = cluster.runner(100, "--zone b --rate 0");
    abroad.holds(100).await;
    let first = cluster.server("--zone a --max-connections 30").await;
    let runner = cluster.runner(40, "--zone a --rate 5");
    first.holds(30).await;
    abroad.holds(110).await;

    // The zone has less than its share of all sessions, and is still levelled.
    let second = cluster.server("--zone a").await;
    abroad.holds(100).await;
    eventually("a level zone", async || second.count().await >= 19).await;

    first.signal(Signal::KILL);
    second.signal(Signal::KILL);
    abroad.holds(140).await;
    let third = cluster.server("--zone a").await;
    third.holds(40).await;
    abroad.holds(100).await;
    runner.finish_unharmed().await;

    cluster.runner(1, "--zone A").logs(r#"no server is in the zone "A""#).await;
}
