//! What a PostgreSQL session keeps when it moves, and when it must not move.

use std::time::Duration;

use tokio::time::sleep;
use zklb_testkit::databases::{Load, Postgres, PostgresClient, postgres_tool};
use zklb_testkit::{Cluster, Process, Signal, eventually, eventually_eq};

use super::{Listener, drain, has_role, level, observe, roll_out, undrain};

/// A primary that has run `setup`, two replicas, and their observers.
pub(super) struct Fleet {
    pub(super) primary: Postgres,
    pub(super) replicas: [Postgres; 2],
    _observers: Vec<Process>,
}

impl Fleet {
    pub(super) async fn start(cluster: &Cluster, setup: &str, flags: &str) -> Self {
        let primary = Postgres::primary().await;
        primary.run(setup).await;
        let replicas = [primary.replica().await, primary.replica().await];
        let _observers = observe(
            cluster,
            "postgres",
            &[primary.port, replicas[0].port, replicas[1].port],
            flags,
        )
        .await;
        for replica in &replicas {
            has_role(cluster, replica.port, "replica").await;
        }
        Self { primary, replicas, _observers }
    }

    fn ports(&self) -> [u16; 2] {
        self.replicas.each_ref().map(|it| it.port)
    }
}

/// Sessions that all begin on the first replica, which then drains.
async fn on_first_replica<const N: usize>(
    cluster: &Cluster,
    fleet: &Fleet,
    listener: &Listener<'_>,
) -> [PostgresClient; N] {
    let [first, second] = fleet.ports();
    drain(cluster, second).await;
    let mut clients = Vec::new();
    for _ in 0..N {
        let client = PostgresClient::connect(listener.port).await;
        listener.moves(&client.address(), first).await;
        clients.push(client);
    }
    undrain(cluster, second).await;
    clients.try_into().ok().unwrap()
}

#[tokio::test]
async fn a_session_still_moves_after_long_rows_have_been_spliced() {
    let cluster = Cluster::shared().await;
    let fleet = Fleet::start(&cluster, "", "--no-rebalance").await;
    let listener = Listener::start(&cluster, "postgres", "--role replica").await;
    let [mut client] = on_first_replica(&cluster, &fleet, &listener).await;
    let lengths = [3_000_001, 2, 70_000, 20_000, 1_200_000];
    let rows =
        client.query(&format!("select repeat('Z', n) from unnest(array{lengths:?}) n")).await;
    assert!(rows == lengths.map(|length| "Z".repeat(length)).join("\n"));

    drain(&cluster, fleet.ports()[0]).await;
    listener.moves(&client.address(), fleet.ports()[1]).await;
    assert_eq!(client.server().await, fleet.ports()[1]);
}

#[tokio::test]
async fn a_rollout_of_two_replicas_fails_no_query_of_four_stock_clients_and_ends_level() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, "", "").await;
    assert!(
        Process::spawn(postgres_tool("pgbench", fleet.primary.port).args(["-i", "-I", "dtGp"]))
            .exit()
            .await
            .success()
    );
    for replica in &fleet.replicas {
        replica.catches_up_with(&fleet.primary).await;
    }
    let listener = Listener::start(&cluster, "postgres", "--role replica").await;
    let flags = "-n -S -M prepared -c 8 -R 200 -T 600";
    let mut pgbench =
        Process::spawn(postgres_tool("pgbench", listener.port).args(flags.split(' ')));
    let mut loads = Vec::new();
    for library in ["psycopg", "asyncpg", "jdbc"] {
        loads.push(Load::start(library, listener.port, 4).await);
    }
    level(&cluster, fleet.ports(), 20).await;

    roll_out(&cluster, async |port| {
        let replica = fleet.replicas.iter_mut().find(|it| it.port == port).unwrap();
        replica.stop(Signal::INT).await;
        replica.start().await;
    })
    .await;
    level(&cluster, fleet.ports(), 20).await;
    for load in loads {
        load.finish_unharmed().await;
    }
    // This is how its own timer ends it.
    pgbench.signal(Signal::ALARM);
    assert!(pgbench.exit().await.success());
}

#[tokio::test]
async fn a_session_keeps_its_rights_its_settings_and_its_statements_when_it_moves() {
    let cluster = Cluster::shared().await;
    let setup = "alter role postgres set app.region = 'east';
        create role reader; create table secrets (tenant text); insert into secrets values ('a'), ('b');
        alter table secrets enable row level security; grant select on secrets to reader;
        create policy own on secrets using (tenant = current_setting('app.tenant', true));
        create function enter(text) returns text language sql as $$ select set_config('app.tenant', $1, false) $$";
    let fleet = Fleet::start(&cluster, setup, "--no-rebalance").await;
    let [first, second] = fleet.ports();
    // The session would otherwise get this server's default.
    fleet.replicas[1].run("alter system set timezone = 'Asia/Tokyo'").await;
    fleet.replicas[1].run("select pg_reload_conf()").await;
    let mut listener = Listener::start(&cluster, "postgres", "--role replica").await;
    let [mut tenant, mut prepared] = on_first_replica(&cluster, &fleet, &listener).await;

    assert_eq!(tenant.query("set role reader; select enter('b')").await, "b");
    let zone = tenant.query("show timezone").await;
    fleet.primary.run("alter role postgres set app.region = 'west'").await;
    fleet.replicas[1].catches_up_with(&fleet.primary).await;
    prepared.query("select 1; prepare by_sql (int) as select $1 + 1; select 1 / 0").await;
    prepared.parse("named", "select $1::int + 2").await;
    prepared.parse("", "select $1::int + 3").await;
    assert_eq!(listener.process.upgrade().await, 2);

    drain(&cluster, first).await;
    listener.moves(&tenant.address(), second).await;
    listener.moves(&prepared.address(), second).await;
    assert_eq!(tenant.query("select current_user, tenant from secrets").await, "reader|b");
    assert_eq!(tenant.query("show timezone").await, zone);
    assert_eq!(tenant.query("show app.region").await, "east");
    assert_eq!(prepared.execute("", &["0"]).await, "3");
    assert_eq!(prepared.execute("named", &["0"]).await, "2");
    assert_eq!(prepared.query("execute by_sql (0)").await, "1");
    assert_eq!(prepared.query("select count(*) from pg_prepared_statements").await, "2");

    tenant.begin_query("select pg_sleep(600)").await;
    let sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
    eventually_eq("a sleeping query", "1", async || fleet.replicas[1].run(sleepers).await).await;
    tenant.cancel().await;
    assert_eq!(tenant.answer().await, "ERROR 57014");
}

#[tokio::test]
async fn a_session_that_cannot_be_carried_whole_stays_and_says_why() {
    let cluster = Cluster::shared().await;
    let setup = "create table doomed (a int); create table news (a int)";
    let fleet = Fleet::start(&cluster, setup, "--no-rebalance --max-lag 1h").await;
    let [first, second] = fleet.ports();
    let listener = Listener::start(&cluster, "postgres", "--role replica").await;
    let cases = [
        ("declare c cursor with hold for select 1", "open cursor"),
        ("select pg_advisory_lock(1)", "advisory lock"),
        ("select setseed(0.5)", "has used setseed"),
        ("select set_config('app.' || 'x', '1', false)", "name is computed"),
        ("prepare p as select * from doomed", "does not exist"),
        ("begin", "its transaction"),
    ];
    let mut clients: [_; 7] = on_first_replica(&cluster, &fleet, &listener).await;
    for (client, (sql, _)) in clients.iter_mut().zip(cases) {
        assert!(!client.query(sql).await.contains("ERROR"));
    }
    fleet.primary.run("drop table doomed").await;
    for replica in &fleet.replicas {
        replica.catches_up_with(&fleet.primary).await;
    }
    clients[4].query("select").await;
    drain(&cluster, first).await;
    for (client, (_, reason)) in clients.iter_mut().zip(cases) {
        listener.pins(&client.address(), reason).await;
        assert_eq!(client.server().await, first);
    }
    let table = cluster
        .zklb(&format!("connections --control {}", listener.process.control().display()))
        .await;
    assert!(table.unwrap().contains("PINNED BECAUSE"));

    // Once the cause has gone, so does the session.
    clients[1].query("select pg_advisory_unlock_all()").await;
    listener.moves(&clients[1].address(), second).await;

    // A session that has seen a write does not go to a replica that lacks it.
    let [.., reader] = &mut clients;
    listener.moves(&reader.address(), second).await;
    fleet.replicas[0].run("select pg_wal_replay_pause()").await;
    fleet.primary.run("insert into news values (1)").await;
    eventually_eq("the write", "1", async || reader.query("select count(*) from news").await).await;
    undrain(&cluster, first).await;
    drain(&cluster, second).await;
    listener.pins(&reader.address(), "yet to catch up").await;
    assert_eq!(reader.query("select count(*) from news").await, "1");
    fleet.replicas[0].run("select pg_wal_replay_resume()").await;
    listener.moves(&reader.address(), first).await;
    assert_eq!(reader.query("select count(*) from news").await, "1");
}

#[tokio::test]
async fn code_that_may_keep_state_outside_the_catalogs_pins_the_sessions_of_its_database() {
    let cluster = Cluster::shared().await;
    let fleet = Fleet::start(&cluster, "", "--no-rebalance").await;
    let [first, second] = fleet.ports();
    let listener = Listener::start(&cluster, "postgres", "--role replica").await;
    let [mut client] = on_first_replica(&cluster, &fleet, &listener).await;
    let change = async |sql| {
        fleet.primary.run(sql).await;
        for replica in &fleet.replicas {
            replica.catches_up_with(&fleet.primary).await;
        }
    };

    // This mode is a variable in the extension's C code.
    change("create extension isn").await;
    assert_eq!(client.query("select isn_weak(true)").await, "t");
    drain(&cluster, first).await;
    listener.pins(&client.address(), "code of the extension isn").await;
    assert_eq!(client.query("select isn_weak()").await, "t");

    change("create language other handler plpgsql_call_handler; drop extension isn").await;
    listener.pins(&client.address(), "code in other").await;
    change("create function shuffle() returns void return setseed(0); drop language other").await;
    listener.pins(&client.address(), "may have run shuffle").await;
    change("drop function shuffle").await;
    listener.moves(&client.address(), second).await;
}

/// Waits until the listener has read the state of `count` idle sessions on `server`.
pub(super) async fn has_read_states(server: &Postgres, count: usize) {
    let sql = "select count(*) from pg_stat_activity where state = 'idle' and query like '%lock_timeout%'";
    eventually_eq("the idle sessions", count.to_string(), async || server.run(sql).await).await;
    // The listener has yet to read the last answer.
    sleep(Duration::from_millis(200)).await;
}

#[tokio::test]
async fn an_idle_session_outlasts_a_crash_but_a_running_query_and_a_terminated_session_do_not() {
    let cluster = Cluster::shared().await;
    let mut fleet = Fleet::start(&cluster, "", "--no-rebalance").await;
    let listener = Listener::start(&cluster, "postgres", "--role replica").await;
    let [mut idle, mut busy, mut terminated] = on_first_replica(&cluster, &fleet, &listener).await;
    idle.query("set app.tenant = 'a'").await;
    let pid = terminated.query("select pg_backend_pid()").await;
    busy.begin_query("select pg_sleep(600)").await;
    has_read_states(&fleet.replicas[0], 2).await;

    fleet.replicas[0].run(&format!("select pg_terminate_backend({pid})")).await;
    assert_eq!(terminated.answer().await, "ERROR 57P01\nCLOSED");

    fleet.replicas[0].stop(Signal::QUIT).await;
    assert!(busy.answer().await.ends_with("CLOSED"));
    listener.moves(&idle.address(), fleet.replicas[1].port).await;
    assert_eq!(idle.query("show app.tenant").await, "a");
    assert!(!idle.transcript.iter().any(|it| it.starts_with('N')), "{:?}", idle.transcript);
    let sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
    assert_eq!(fleet.replicas[1].run(sleepers).await, "0");
}

#[tokio::test]
async fn replication_passes_untouched_and_a_listener_that_stops_ends_sessions_between_transactions()
{
    let cluster = Cluster::shared().await;
    let primary = Postgres::primary().await;
    let _observers = observe(&cluster, "postgres", &[primary.port], "").await;
    let mut listener = Listener::start(&cluster, "postgres", "--drain-timeout 1m").await;
    let mut replication =
        PostgresClient::connect_with(listener.port, &[("replication", "true")]).await.unwrap();
    assert!(replication.query("IDENTIFY_SYSTEM").await.contains("|1|0/"));
    listener.pins(&replication.address(), "replication").await;
    drop(replication);

    let mut idle = PostgresClient::connect(listener.port).await;
    let mut busy = PostgresClient::connect(listener.port).await;
    busy.query("begin; create table kept ()").await;
    listener.process.signal(Signal::TERM);
    assert_eq!(idle.answer().await, "ERROR 57P01\nCLOSED");
    assert_eq!(busy.query("commit").await, "");
    assert_eq!(busy.answer().await, "ERROR 57P01\nCLOSED");
    eventually("its exit", async || !listener.process.is_running()).await;
    assert_eq!(primary.run("select count(*) from kept").await, "0");
}
