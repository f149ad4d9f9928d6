//! Which server gets a listener's connections.

use zklb_testkit::databases::{Postgres, PostgresClient, Redis, RedisClient, postgres_tool};
use zklb_testkit::{Cluster, Process, eventually};

use super::postgres::has_read_states;
use super::{Listener, has_role, observe};

#[tokio::test]
async fn reads_leave_a_replica_that_lags_and_writes_leave_a_primary_that_has_a_successor() {
    let cluster = Cluster::shared().await;
    let primary = Postgres::primary().await;
    primary.run("create table news (a int)").await;
    let replica = primary.replica().await;
    let _observers =
        observe(&cluster, "postgres", &[primary.port, replica.port], "--max-lag 1s").await;
    has_role(&cluster, replica.port, "replica").await;
    let reads = Listener::start(&cluster, "postgres", "--role replica").await;
    let writes = Listener::start(&cluster, "postgres", "").await;
    let mut reader = PostgresClient::connect(reads.port).await;
    assert_eq!(reader.server().await, replica.port);

    replica.run("select pg_wal_replay_pause()").await;
    primary.run("insert into news values (1)").await;
    reads.moves(&reader.address(), primary.port).await;
    assert_eq!(reader.query("select count(*) from news").await, "1");
    let status = cluster.zklb("status").await.unwrap();
    assert!(status.contains("up, primary") && status.contains("up, lagging replica"), "{status}");
    replica.run("select pg_wal_replay_resume()").await;
    reads.moves(&reader.address(), replica.port).await;
    drop(reader);
    let refusal = cluster.zklb(&format!("drain 127.0.0.1:{}", primary.port)).await.unwrap_err();
    assert!(refusal.contains("is the primary"), "{refusal}");

    // The old primary goes on running, and has a write that the new one never gets.
    let mut early = PostgresClient::connect(writes.port).await;
    has_read_states(&primary, 1).await;
    replica.catches_up_with(&primary).await;
    replica.run("alter system set primary_conninfo = ''").await;
    replica.run("select pg_reload_conf()").await;
    eventually("the end of streaming", async || {
        primary.run("select count(*) from pg_stat_replication").await == "0"
    })
    .await;
    let mut late = PostgresClient::connect(writes.port).await;
    late.query("insert into news values (2)").await;
    let mut unfinished = PostgresClient::connect(writes.port).await;
    unfinished.query("begin; insert into news values (3)").await;
    replica.promote().await;
    assert_eq!(late.answer().await, "ERROR 57P01\nCLOSED");
    writes.process.logs("may lack writes that it has seen").await;
    assert_eq!(unfinished.query("commit").await, "ERROR 57P01\nCLOSED");
    assert_eq!(early.server().await, replica.port);
    assert_eq!(PostgresClient::connect(writes.port).await.server().await, replica.port);
}

#[tokio::test]
async fn while_two_servers_claim_to_be_the_primary_neither_gets_a_write() {
    let cluster = Cluster::shared().await;
    let [first, second] = [Redis::primary("").await, Redis::primary("").await];
    let _observers = observe(&cluster, "redis", &[first.port], "").await;
    let listener = Listener::start(&cluster, "redis", "--connect-timeout 2s").await;
    let mut patient = RedisClient::connect(listener.port).await;
    let mut hasty = RedisClient::connect(listener.port).await;
    assert_eq!(patient.call("INCR count").await, "1");
    assert_eq!(hasty.call("INCR count").await, "2");

    let _rival = observe(&cluster, "redis", &[second.port], "").await;
    listener.process.logs("nothing tells which is the later").await;
    assert!(cluster.zklb("status").await.unwrap().contains("NO WRITES"));
    assert_eq!(hasty.call("INCR count").await, "CLOSED");
    let refusal = RedisClient::connect(listener.port).await.replies(1).await;
    assert!(
        refusal.starts_with("-ERR zklb:") && refusal.contains("claim to be the primary"),
        "{refusal}"
    );

    second.run(&format!("REPLICAOF 127.0.0.1 {}", first.port)).await;
    eventually("the end of the dispute", async || {
        listener.process.stderr().matches("the primary is").count() == 2
    })
    .await;
    assert_eq!(patient.call("INCR count").await, "3");

    // psql asks for TLS first, and would hide an error that came in answer to that.
    let mistaken = Listener::start(&cluster, "postgres", "--connect-timeout 500ms").await;
    let mut psql = Process::spawn(&mut postgres_tool("psql", mistaken.port));
    psql.exit().await;
    assert!(
        psql.stderr().contains("an observer with this listener's --protocol"),
        "{}",
        psql.stderr()
    );
}

#[tokio::test]
async fn settings_that_do_not_fit_a_database_are_refused_with_the_remedy() {
    let cluster = Cluster::shared().await;
    for (command, flags, remedy) in [
        ("client-runner", "--listen 0 --role replica", "--role needs --protocol postgres or redis"),
        (
            "client-runner",
            "--listen 0 --protocol redis --servers 127.0.0.1:1",
            "--servers cannot be used",
        ),
        (
            "client-runner",
            "--listen 0 --protocol postgres --tls-ca ca.pem",
            "use --database-tls-ca",
        ),
        (
            "client-runner",
            "--listen 0 --protocol postgres --passfile /dev/null",
            "*:*:DATABASE:USER:PASSWORD",
        ),
        ("work-server", "--forward 1 --protocol postgres", "use --observe"),
        (
            "work-server",
            "--observe 1 --check-user me",
            "--check-user needs --protocol postgres or redis",
        ),
        (
            "work-server",
            "--observe 1 --protocol redis --check-password-file /no/hunter2",
            "--check-password-file",
        ),
        ("zklb", "pause -- true", "service"),
    ] {
        let mut process = Process::spawn(&mut cluster.command(command, flags));
        assert!(!process.exit().await.success(), "{flags}");
        assert!(
            process.stderr().contains(remedy) && !process.stderr().contains("hunter2"),
            "{}",
            process.stderr()
        );
    }
}
