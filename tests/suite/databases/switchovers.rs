//! A change of primary, with and without `zklb pause`.

use zklb_testkit::databases::{
    Load, Patroni, Postgres, PostgresClient, Redis, RedisClient, postgres_tool,
};
use zklb_testkit::{Cluster, Process, Signal, eventually};

use super::{Listener, has_role, observe};

#[tokio::test]
async fn a_patroni_switchover_under_a_pause_fails_no_client_and_has_each_commit_once() {
    let cluster = Cluster::shared().await;
    let [old, new] = Patroni::pair(&cluster).await;
    let _observers = observe(&cluster, "postgres", &[old.port, new.port], "").await;
    assert!(
        Process::spawn(postgres_tool("pgbench", old.port).args(["-i", "-I", "dtGp"]))
            .exit()
            .await
            .success()
    );
    let listeners = [
        Listener::start(&cluster, "postgres", "").await,
        Listener::start(&cluster, "postgres", "").await,
    ];
    let flags = "-n -M prepared -c 4 -R 50 -T 600";
    let benches = listeners
        .each_ref()
        .map(|it| Process::spawn(postgres_tool("pgbench", it.port).args(flags.split(' '))));
    let mut counter = PostgresClient::connect(listeners[0].port).await;
    let commits = async |counter: &mut PostgresClient| {
        counter.query("select count(*) from pgbench_history").await.parse::<u64>().unwrap()
    };
    eventually("some commits", async || commits(&mut counter).await > 50).await;
    let mut pinned = PostgresClient::connect(listeners[1].port).await;
    pinned.query("create temp table own ()").await;

    let switchover = format!("patronictl -c {} switchover --force", old.config().display());
    let said = cluster
        .zklb(&format!("pause --wait 20s --timeout 1m --new-primary -- {switchover}"))
        .await
        .unwrap();
    assert!(
        said.contains("paused 2 listeners")
            && said.contains(&format!(":{} as the primary", new.port)),
        "{said}"
    );
    assert_eq!(pinned.answer().await, "ERROR 57P01\nCLOSED");
    assert_eq!(counter.server().await, new.port);
    let before = commits(&mut counter).await;
    eventually("more commits", async || commits(&mut counter).await > before + 50).await;

    let mut processed = 0;
    for mut bench in benches {
        bench.signal(Signal::ALARM);
        assert!(bench.exit().await.success());
        let report = bench.stdout();
        processed += report
            .split("actually processed: ")
            .nth(1)
            .unwrap()
            .lines()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap();
    }
    assert_eq!(commits(&mut counter).await, processed);
    let is_whole = "select (select sum(abalance) from pgbench_accounts) = (select sum(delta) from pgbench_history)";
    assert_eq!(counter.query(is_whole).await, "t");
}

#[tokio::test]
async fn a_pause_runs_its_command_only_once_every_listener_has_confirmed_and_ends_by_itself() {
    let cluster = Cluster::shared().await;
    let primary = Postgres::primary().await;
    let _observers = observe(&cluster, "postgres", &[primary.port], "").await;
    let mut listener = Listener::start(&cluster, "postgres", "").await;
    let mut client = PostgresClient::connect(listener.port).await;
    let is_refused = async |cause: &str| {
        let mut pause =
            Process::spawn(&mut cluster.command("zklb", "pause --wait 2s -- echo has run"));
        assert!(!pause.exit().await.success() && !pause.stdout().contains("has run"));
        assert!(pause.stderr().contains(cause), "{}", pause.stderr());
    };
    client.query("begin").await;
    is_refused("still has 1 open transaction").await;
    assert_eq!(client.query("create table writes (); commit").await, "");

    listener.process.signal(Signal::STOP);
    is_refused("has not answered").await;
    listener.process.signal(Signal::CONT);

    let mut plain = cluster.listener("").await;
    cluster.has_children(&format!("/zklb/{}/listeners", cluster.name), 2).await;
    is_refused("cannot pause").await;
    plain.signal(Signal::TERM);
    plain.exit().await;

    // The write waits through an upgrade of its listener, and until the killed tool's session has expired.
    let mut pause =
        Process::spawn(&mut cluster.command("zklb", "pause --wait 20s --timeout 10m -- cat"));
    pause.prints("paused 1 listener").await;
    is_refused("another pause").await;
    assert_eq!(listener.process.upgrade().await, 1);
    client.begin_query("insert into writes default values").await;
    client.cancel().await;
    assert_eq!(client.answer().await, "ERROR 57014");
    client.begin_query("insert into writes default values").await;
    let newcomer = tokio::spawn(PostgresClient::connect(listener.port));
    listener.process.logs("holding new transactions").await;
    assert_eq!(primary.run("select count(*) from writes, pg_sleep(0.3)").await, "0");
    assert!(!newcomer.is_finished());
    pause.signal(Signal::KILL);
    assert_eq!(client.answer().await, "");
    assert_eq!(newcomer.await.unwrap().query("select count(*) from writes").await, "1");
    pause.exit().await;

    // A listener keeps the time limit by itself.
    let pause = Process::spawn(
        &mut cluster.command("zklb", "pause --timeout 3s --session-timeout 20s -- cat"),
    );
    pause.prints("paused 1 listener").await;
    pause.signal(Signal::STOP);
    assert_eq!(client.query("select 1").await, "1");
    listener.process.logs("has reached its limit").await;
}

async fn redis_pair(cluster: &Cluster) -> (Redis, Redis, Vec<Process>) {
    let old = Redis::primary("").await;
    let new = old.replica().await;
    let observers = observe(cluster, "redis", &[old.port, new.port], "").await;
    has_role(cluster, new.port, "replica").await;
    (old, new, observers)
}

#[tokio::test]
async fn a_redis_failover_fails_no_writer_and_has_each_write_once_and_in_order() {
    let cluster = Cluster::shared().await;
    let (old, new, _observers) = redis_pair(&cluster).await;
    let listener = Listener::start(&cluster, "redis", "").await;
    let loads = [
        Load::start("resp2-writer", listener.port, 4).await,
        Load::start("resp3-writer", listener.port, 4).await,
    ];
    let mut blocked = RedisClient::connect(listener.port).await;
    blocked.send("BLPOP jobs 0").await;

    for (from, to) in [(&old, &new), (&new, &old)] {
        eventually("the blocked client", async || {
            from.run("INFO clients").await.contains("blocked_clients:1\r")
        })
        .await;
        eventually("a replica", async || {
            from.run("INFO replication").await.contains("state=online")
        })
        .await;
        assert_eq!(from.run("FAILOVER").await, "OK");
        listener.moves(&blocked.address(), to.port).await;
        let total = to.run("SELECT 3; GET total").await;
        eventually("more writes", async || to.run("SELECT 3; GET total").await != total).await;
    }
    old.run("RPUSH jobs one").await;
    assert_eq!(blocked.replies(1).await, "jobs one");
    let mut done = 0;
    for load in loads {
        done += load.finish_unharmed().await;
    }
    assert_eq!(old.run("SELECT 3; GET total").await, format!("OK; {done}"));
}

#[tokio::test]
async fn a_refused_write_is_sent_again_only_if_nothing_behind_it_has_had_an_effect() {
    let cluster = Cluster::shared().await;
    let old = Redis::primary("").await;
    let new = old.replica().await;
    // The old primary's observer is the last to know.
    let _stale = cluster.observe(old.port, "--protocol redis --check-interval 1h").await;
    let _observers = observe(&cluster, "redis", &[new.port], "").await;
    let listener = Listener::start(&cluster, "redis", "--connect-timeout 1m").await;
    let cases = [
        ("PING", "INCR a; GET a; SELECT 1; INCR a", "1; 1; OK; 1"),
        ("MULTI; INCR b", "INCR b; EXEC", "QUEUED; 1 2"),
        ("MULTI; INCR c", "EXEC", "1"),
        (
            "PING",
            "MULTI; INCR f; EVALSHA e0e1f9fabfc9d4800c877a703b823ac0578ff8db 0; EXEC",
            "OK; QUEUED; QUEUED; 1 1",
        ),
        (
            "PING",
            "INCR d; PUBLISH news d",
            "-READONLY You can't write against a read only replica.; 0",
        ),
        ("WATCH e", "MULTI; INCR e", "OK; -READONLY You can't write against a read only replica."),
    ];
    RedisClient::connect(listener.port).await.call("SCRIPT LOAD return~1").await;
    let mut clients = Vec::new();
    for (before, ..) in cases {
        let mut client = RedisClient::connect(listener.port).await;
        client.call(before).await;
        clients.push(client);
    }
    // FAILOVER holds the writes for as long as the replica has not caught up.
    new.run("CLIENT PAUSE 60000 WRITE").await;
    old.run("SET behind 1").await;
    assert_eq!(old.run("FAILOVER").await, "OK");
    for (client, (_, during, _)) in clients.iter_mut().zip(cases) {
        client.send(during).await;
    }
    eventually("the held writes", async || {
        old.run("INFO clients").await.contains("blocked_clients:6\r")
    })
    .await;
    new.run("CLIENT UNPAUSE").await;
    for (client, (_, during, expected)) in clients.iter_mut().zip(cases) {
        assert_eq!(client.replies(during.split(';').count()).await, expected, "{during}");
    }
    assert_eq!(new.run("MGET a b c d e").await, "1 2 1 $-1 $-1");
}

#[tokio::test]
async fn a_sentinel_failover_under_a_pause_fails_no_writer_and_loses_no_write() {
    let cluster = Cluster::shared().await;
    let old = Redis::primary("").await;
    let new = old.replica().await;
    let _observers = observe(&cluster, "redis", &[old.port, new.port], "--max-lag 1h").await;
    has_role(&cluster, new.port, "replica").await;
    let sentinel = old.sentinel().await;
    let listener = Listener::start(&cluster, "redis", "").await;
    let load = Load::start("resp3-writer", listener.port, 4).await;
    let failover = format!("redis-cli -p {} sentinel failover cache", sentinel.port);

    // Sentinel would promote this replica without the last write.
    new.run("CLIENT PAUSE 600000 WRITE").await;
    old.run("SET last write").await;
    let refusal = cluster.zklb(&format!("pause --wait 4s -- {failover}")).await.unwrap_err();
    assert!(refusal.contains("has not caught up"), "{refusal}");
    new.run("CLIENT UNPAUSE").await;
    let said = cluster
        .zklb(&format!("pause --wait 20s --timeout 1m --new-primary -- {failover}"))
        .await
        .unwrap();
    assert!(said.contains(&format!(":{} as the primary", new.port)), "{said}");
    let total = new.run("SELECT 3; GET total").await;
    eventually("more writes", async || new.run("SELECT 3; GET total").await != total).await;
    let done = load.finish_unharmed().await;
    assert_eq!(new.run("SELECT 3; GET total").await, format!("OK; {done}"));
}
