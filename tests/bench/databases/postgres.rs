//! A listener for PostgreSQL beside PgBouncer in session mode.

use std::process::Command;

use zklb_localzk::free_port;
use zklb_testkit::databases::{Postgres, PostgresClient, message, postgres_tool};
use zklb_testkit::{Cluster, NOBODY, Process, Program};

use super::{compare_cpu, compare_idle_memory, time_moves, watch_memory};
use crate::table::Table;

const CLIENTS: u32 = 16;
const QUERIES: u32 = 1000;
const IDLE: usize = 400;

pub async fn run() -> Table {
    let mut table = Table::new("a listener's one thread, before PostgreSQL");
    let cluster = Cluster::start(1).await;
    let mut primary = Postgres::primary().await;
    primary.configure("max_connections = 1000");
    primary.stop(zklb_testkit::Signal::INT).await;
    primary.start().await;
    assert!(
        Process::spawn(postgres_tool("pgbench", primary.port).arg("-i")).exit().await.success()
    );
    let mut observers = vec![cluster.observe(primary.port, "--protocol postgres").await];
    let listener = cluster.listener("--protocol postgres --threads 1").await;
    let pgbouncer = pgbouncer(&primary).await;
    let contenders =
        [("zklb", &*listener, listener.port), ("PgBouncer", &*pgbouncer, pgbouncer.port)];

    for mode in ["simple", "prepared"] {
        let pgbench = |port| {
            let mut command = postgres_tool("pgbench", port);
            command.args(format!("-n -S -M {mode} -c {CLIENTS} -t {QUERIES}").split(' '));
            command
        };
        let measure = format!("µs of CPU per {mode} query of pgbench");
        compare_cpu(&mut table, &measure, contenders.into(), CLIENTS * QUERIES, pgbench).await;
    }
    compare_idle_memory(&mut table, &contenders, IDLE, async |port| {
        let mut client = PostgresClient::connect(port).await;
        client.query("select 1").await;
        client
    })
    .await;
    drop(pgbouncer);
    watch_memory(
        &mut table,
        "MiB more while 1 GB is copied in and out",
        &listener,
        copy(listener.port),
    )
    .await;

    let replicas = [primary.replica().await, primary.replica().await];
    for replica in &replicas {
        observers.push(cluster.observe(replica.port, "--protocol postgres").await);
    }
    let listener = cluster.listener("--protocol postgres --threads 1 --role replica").await;
    let mut client = PostgresClient::connect(listener.port).await;
    client.query("set app.tenant = 1; set work_mem = '8MB'").await;
    client.parse("balance", "select abalance from pgbench_accounts where aid = $1").await;
    time_moves(&mut table, &cluster, async || client.server().await).await;
    table
}

async fn pgbouncer(server: &Postgres) -> Program {
    let port = free_port().unwrap();
    let users = server.write("users", "\"postgres\" \"\"\n");
    let config = format!(
        "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir =\npool_mode = session\nauth_type = trust\nauth_file = {}\nmax_client_conn = 2000\n\
         default_pool_size = 900\nlog_connections = 0\nlog_disconnections = 0\n",
        server.port,
        users.display()
    );
    // It refuses to run as root.
    let mut command = Command::new("unshare");
    command
        .args([&format!("--map-user={NOBODY}"), "/usr/sbin/pgbouncer"])
        .arg(server.write("pgbouncer.ini", &config));
    Program::spawn(port, &mut command).await
}

async fn copy(port: u16) {
    let mut client = PostgresClient::connect(port).await;
    client.query("create table sink (line text); copy sink from stdin where false").await;
    let rows = message(b'd', &[&[&[b'x'; 999][..], b"\n"].concat().repeat(1000)]);
    for _ in 0..1000 {
        client.send(&rows).await;
    }
    client.send(&message(b'c', &[])).await;
    assert_eq!(client.answer().await, "");
    let mut psql = postgres_tool("psql", port);
    psql.args([
        "-o",
        "/dev/null",
        "-c",
        "copy (select repeat('x', 999) from generate_series(1, 1000000)) to stdout",
    ]);
    assert!(Process::spawn(&mut psql).exit().await.success());
}
