//! What a Redis connection keeps when it moves, and when it must not move.

use std::collections::BTreeSet;
use std::process::Command;

use zklb_testkit::databases::{Load, Redis, RedisClient};
use zklb_testkit::{Cluster, Process, Signal, eventually};

use super::{Listener, drain, has_role, level, observe, roll_out, undrain};

struct Fleet {
    _primary: Redis,
    replicas: [Redis; 2],
    _observers: Vec<Process>,
}

impl Fleet {
    async fn start(cluster: &Cluster, setup: &str, flags: &str) -> Self {
        let primary = Redis::primary("enable-debug-command yes").await;
        primary.run(setup).await;
        let replicas = [primary.replica().await, primary.replica().await];
        let _observers =
            observe(cluster, "redis", &[primary.port, replicas[0].port, replicas[1].port], flags)
                .await;
        for replica in &replicas {
            has_role(cluster, replica.port, "replica").await;
        }
        Self { _primary: primary, replicas, _observers }
    }

    fn ports(&self) -> [u16; 2] {
        self.replicas.each_ref().map(|it| it.port)
    }

    async fn on_first_replica<const N: usize>(
        &self,
        cluster: &Cluster,
        listener: &Listener<'_>,
    ) -> [RedisClient; N] {
        let [first, second] = self.ports();
        drain(cluster, second).await;
        let mut clients = Vec::new();
        for _ in 0..N {
            let client = RedisClient::connect(listener.port).await;
            listener.moves(&client.address(), first).await;
            clients.push(client);
        }
        undrain(cluster, second).await;
        clients.try_into().ok().unwrap()
    }
}

#[tokio::test]
async fn a_rollout_of_two_replicas_fails_no_command_of_stock_clients_and_ends_level() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, "SELECT 3; SET home three", "").await;
    let listener = Listener::start(&cluster, "redis", "--role replica").await;
    let flags = format!(
        "-n 19 redis-benchmark -p {} -c 4 -P 4 -l -q -t ping_inline,get -n 1000000000",
        listener.port
    );
    let mut benchmark = Process::spawn(Command::new("nice").args(flags.split(' ')));
    let loads = [
        Load::start("resp2", listener.port, 8).await,
        Load::start("resp3", listener.port, 8).await,
    ];
    level(&cluster, fleet.ports(), 20).await;

    roll_out(&cluster, async |port| {
        let replica = fleet.replicas.iter_mut().find(|it| it.port == port).unwrap();
        replica.stop(Signal::TERM).await;
        replica.start().await;
    })
    .await;
    level(&cluster, fleet.ports(), 20).await;
    for load in loads {
        load.finish_unharmed().await;
    }
    assert!(benchmark.is_running(), "it ends at the first error");
}

#[tokio::test]
async fn a_primary_shares_its_connections_with_a_replica_if_their_listener_takes_any_role() {
    let cluster = Cluster::shared().await;
    let primary = Redis::primary("").await;
    let listener = Listener::start(&cluster, "redis", "--role any").await;
    let _observer = observe(&cluster, "redis", &[primary.port], "").await;
    let mut clients = Vec::new();
    for _ in 0..10 {
        let mut client = RedisClient::connect(listener.port).await;
        assert_eq!(client.server().await, primary.port);
        clients.push(client);
    }
    let replica = primary.replica().await;
    let _observer = observe(&cluster, "redis", &[replica.port], "").await;
    level(&cluster, [primary.port, replica.port], 10).await;
}

#[tokio::test]
async fn a_connection_moves_only_with_all_its_state_and_a_subscriber_is_closed() {
    let cluster = Cluster::shared().await;
    let fleet = Fleet::start(&cluster, "DEBUG POPULATE 3000", "--no-rebalance").await;
    let [first, second] = fleet.ports();
    let mut listener = Listener::start(&cluster, "redis", "--role replica").await;
    let [
        mut scanner,
        mut watcher,
        mut tracker,
        mut subscriber,
        mut scripted,
        mut stranger,
        mut named,
    ] = fleet.on_first_replica(&cluster, &listener).await;

    let mut keys = BTreeSet::new();
    let mut scan = async |scanner: &mut RedisClient, cursor: &str| {
        let reply = scanner.call(&format!("SCAN {cursor} COUNT 500")).await;
        let mut words = reply.split(' ').map(String::from);
        let next = words.next().unwrap();
        keys.extend(words);
        next
    };
    let mut cursor = scan(&mut scanner, "0").await;
    watcher.call("WATCH key:1").await;
    tracker.call("HELLO 3; CLIENT TRACKING on").await;
    assert_eq!(subscriber.call("SUBSCRIBE news").await, "subscribe news 1");
    named.call("HELLO 3 SETNAME me; SELECT 2").await;
    let unseen = fleet.replicas[0].run("SCRIPT LOAD return~2").await;
    assert_eq!(stranger.call(&format!("EVALSHA {unseen} 0")).await, "2");
    assert_eq!(listener.process.upgrade().await, 7);
    let script = named.call("SCRIPT LOAD return~1").await;
    assert_eq!(scripted.call(&format!("SCRIPT EXISTS {script} unknown")).await, "1 0");

    drain(&cluster, first).await;
    assert_eq!(subscriber.replies(1).await, "CLOSED");
    listener.moves(&scripted.address(), second).await;
    assert_eq!(scripted.call(&format!("EVALSHA {script} 0")).await, "1");
    listener.moves(&named.address(), second).await;
    assert_eq!(named.call("CLIENT GETNAME; DBSIZE; GET none").await, "me; 0; _");
    for (client, reason) in [
        (&scanner, "cursor"),
        (&watcher, "transaction"),
        (&tracker, "tracks"),
        (&stranger, "script"),
    ] {
        listener.pins(&client.address(), reason).await;
        listener.moves(&client.address(), first).await;
    }
    while cursor != "0" {
        cursor = scan(&mut scanner, &cursor).await;
    }
    assert_eq!(keys.len(), 3000);
    listener.moves(&scanner.address(), second).await;
}

#[tokio::test]
async fn a_connection_still_moves_after_long_values_have_been_spliced_each_way() {
    let cluster = Cluster::shared().await;
    let fleet = Fleet::start(&cluster, "PING", "--no-rebalance").await;
    let listener = Listener::start(&cluster, "redis", "--role replica").await;
    let [mut client] = fleet.on_first_replica(&cluster, &listener).await;
    let values = [3_000_001, 2, 70_000, 20_000, 1_200_000].map(|length| "$".repeat(length));
    let commands = values.each_ref().map(|value| format!("ECHO {value}"));
    assert!(client.call(&commands.join(";")).await == values.join("; "));

    drain(&cluster, fleet.ports()[0]).await;
    listener.moves(&client.address(), fleet.ports()[1]).await;
    assert_eq!(client.server().await, fleet.ports()[1]);
}

#[tokio::test]
async fn an_idle_connection_outlasts_a_crash_but_one_that_was_killed_does_not() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, "SELECT 3; SET home three", "--no-rebalance").await;
    let listener = Listener::start(&cluster, "redis", "--role replica").await;
    let [mut idle, mut killed, mut blocked] = fleet.on_first_replica(&cluster, &listener).await;
    idle.call("SELECT 3; GET home").await;
    killed.call("CLIENT SETNAME victim; GET home").await;
    blocked.send("XREAD BLOCK 0 STREAMS events 0").await;
    let mut listed = String::new();
    eventually("the listener to ask for the position", async || {
        listed = fleet.replicas[0].run("CLIENT LIST").await;
        [" db=3 ", "name=victim"]
            .iter()
            .all(|own| listed.lines().any(|it| it.contains(own) && it.contains("cmd=info")))
    })
    .await;

    let victim = listed
        .lines()
        .find(|it| it.contains("name=victim"))
        .unwrap()
        .split([' ', '='])
        .nth(1)
        .unwrap();
    assert_eq!(fleet.replicas[0].run(&format!("CLIENT KILL ID {victim}")).await, "1");
    assert_eq!(killed.replies(1).await, "CLOSED");

    fleet.replicas[0].stop(Signal::KILL).await;
    assert_eq!(blocked.replies(1).await, "CLOSED");
    listener.moves(&idle.address(), fleet.replicas[1].port).await;
    assert_eq!(idle.call("GET home").await, "three");
}
