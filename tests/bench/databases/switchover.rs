//! A planned change of primary under writers that reconnect at once, through a listener and through HAProxy.

use std::process::Command;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use zklb_localzk::free_port;
use zklb_testkit::databases::{Patroni, PostgresClient, Redis, RedisClient};
use zklb_testkit::{Cluster, Process, Program, eventually};

use crate::effort::rounds;
use crate::table::Table;

const ROUNDS: u32 = 3;
const WRITERS: usize = 20;
const PACE: Duration = Duration::from_millis(10);
/// How long the writers go on before a switchover, and after it. HAProxy's checks see a change within that.
const MARGIN: Duration = Duration::from_secs(4);

pub async fn run() -> Table {
    let mut table = Table::new(format!("{WRITERS} writers through a switchover"));
    postgres(&mut table).await;
    redis(&mut table).await;
    table
}

async fn postgres(table: &mut Table) {
    let cluster = Cluster::start(1).await;
    let mut members = Patroni::pair(&cluster).await;
    let _observers =
        join_all(members.iter().map(|it| cluster.observe(it.port, "--protocol postgres"))).await;
    let listener = cluster.listener("--protocol postgres").await;
    let servers = members.each_ref().map(|it| format!("{} check port {}", it.port, it.api));
    let haproxy = haproxy("option httpchk GET /primary", servers).await;
    PostgresClient::connect(members[0].port).await.query("create table writes ()").await;
    let switchover = format!("patronictl -c {} switchover --force", members[0].config().display());

    for _ in rounds(ROUNDS) {
        for (who, port) in [("zklb pause", listener.port), ("HAProxy", haproxy.port)] {
            let write = async |client: &mut Option<PostgresClient>| {
                if client.is_none() {
                    *client = PostgresClient::connect_with(port, &[]).await.ok();
                }
                let Some(open) = client else { return false };
                let has_written = open.query("insert into writes default values").await.is_empty();
                client.take_if(|_| !has_written);
                has_written
            };
            measure(table, "Patroni", who, write, async {
                if port == listener.port {
                    cluster.zklb(&format!("pause --new-primary -- {switchover}")).await.unwrap();
                } else {
                    let mut command = Command::new("sh");
                    assert!(
                        Process::spawn(command.args(["-c", &switchover])).exit().await.success()
                    );
                }
                members.reverse();
                members[0].becomes("primary").await;
                members[1].becomes("replica").await;
            })
            .await;
        }
    }
}

async fn redis(table: &mut Table) {
    let cluster = Cluster::start(1).await;
    let primary = Redis::primary("").await;
    let replica = primary.replica().await;
    let mut servers = [primary, replica];
    let _observers =
        join_all(servers.iter().map(|it| cluster.observe(it.port, "--protocol redis"))).await;
    let listener = cluster.listener("--protocol redis").await;
    let check = "option tcp-check\ntcp-check send info\\ replication\\r\\n\ntcp-check expect string role:master";
    let haproxy = haproxy(check, servers.each_ref().map(|it| format!("{} check", it.port))).await;

    for _ in rounds(ROUNDS) {
        for (who, port) in
            [("zklb", listener.port), ("zklb pause", listener.port), ("HAProxy", haproxy.port)]
        {
            let write = async |client: &mut Option<RedisClient>| {
                let mut open = match client.take() {
                    Some(open) => open,
                    None => RedisClient::connect(port).await,
                };
                let has_written = open.call("INCR writes").await.parse::<u64>().is_ok();
                *client = has_written.then_some(open);
                has_written
            };
            measure(table, "FAILOVER", who, write, async {
                if who == "zklb pause" {
                    let failover = format!("redis-cli -p {} failover", servers[0].port);
                    cluster.zklb(&format!("pause --new-primary -- {failover}")).await.unwrap();
                } else {
                    assert_eq!(servers[0].run("FAILOVER").await, "OK");
                }
                servers.reverse();
                eventually("a new primary", async || {
                    servers[0].run("ROLE").await.starts_with("master")
                })
                .await;
            })
            .await;
        }
    }
}

/// HAProxy checks once a second as observers do, and acts on the first result.
async fn haproxy(check: &str, servers: [String; 2]) -> Program {
    let servers =
        servers.iter().enumerate().map(|(index, it)| format!("server s{index} 127.0.0.1:{it}\n"));
    let config = format!(
        "listen database\nmode tcp\nbind 127.0.0.1:PORT\ntimeout connect 5s\ntimeout client 1h\ntimeout server 1h\n{check}\n\
         default-server inter 1s rise 1 fall 1 on-marked-down shutdown-sessions\n{}",
        String::from_iter(servers)
    );
    let haproxy =
        Program::start(free_port().unwrap(), "/usr/sbin/haproxy -f config", &config).await;
    sleep(MARGIN).await;
    haproxy
}

/// Runs the writers through `switch`. `write` makes one write on a writer's connection, which it opens if there is
/// none.
async fn measure<Client>(
    table: &mut Table,
    name: &str,
    who: &str,
    write: impl AsyncFn(&mut Option<Client>) -> bool,
    switch: impl Future<Output = ()>,
) {
    let stop = CancellationToken::new();
    let writer = async |_| {
        let mut client = None;
        let mut errors = 0;
        let mut longest = Duration::ZERO;
        let mut written_at = Instant::now();
        while !stop.is_cancelled() || client.is_none() {
            if write(&mut client).await {
                longest = longest.max(std::mem::replace(&mut written_at, Instant::now()).elapsed());
            } else {
                errors += 1;
            }
            sleep(PACE).await;
        }
        (errors, longest)
    };
    let (outcomes, ()) = tokio::join!(join_all((0..WRITERS).map(writer)), async {
        sleep(MARGIN).await;
        switch.await;
        sleep(MARGIN).await;
        stop.cancel();
    });
    let errors: u32 = outcomes.iter().map(|it| it.0).sum();
    table.add(&format!("{name}: failed writes"), who, errors.into());
    let harmed = outcomes.iter().filter(|it| it.0 > 0).count();
    table.add(&format!("{name}: writers that saw an error"), who, harmed as f64);
    let longest = outcomes.iter().map(|it| it.1).max().unwrap_or_default();
    table.add(
        &format!("{name}: longest gap between a writer's writes, s"),
        who,
        longest.as_secs_f64(),
    );
}
