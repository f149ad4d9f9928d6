//! A listener for Redis beside one that relays the same bytes blindly.

use std::process::Command;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use zklb_testkit::Cluster;
use zklb_testkit::databases::{Redis, RedisClient};

use super::{compare_cpu, compare_idle_memory, time_moves, watch_memory};
use crate::bare;
use crate::table::Table;

const REQUESTS: u32 = 50_000;
const LARGE_REQUESTS: u32 = 300;
const IDLE: usize = 2000;
const GIGABYTE: u64 = 1_000_000_000;

pub async fn run() -> Table {
    let mut table = Table::new("a listener's one thread, before Redis");
    let cluster = Cluster::start(1).await;
    let primary = Redis::primary("proto-max-bulk-len 2gb\nclient-query-buffer-limit 2gb").await;
    let mut observers =
        vec![cluster.observe(primary.port, "--protocol redis --check-timeout 20s").await];
    let listener = cluster.listener("--protocol redis --threads 1").await;
    let plain = cluster.listener("--threads 1").await;
    let contenders =
        [("--protocol redis", &*listener, listener.port), ("without", &*plain, plain.port)];

    for (depth, measure) in [(1, "µs of CPU per GET"), (16, "µs of CPU per GET in pipelines of 16")]
    {
        let benchmark = |port| {
            let mut command = Command::new("redis-benchmark");
            command.args(
                format!("-p {port} -q -t get -c 50 -P {depth} -n {}", REQUESTS * depth).split(' '),
            );
            command
        };
        compare_cpu(&mut table, measure, contenders.into(), REQUESTS * depth, benchmark).await;
    }
    let large = |port| {
        let mut command = Command::new("redis-benchmark");
        command.args(format!("-p {port} -q -t get -c 1 -n {LARGE_REQUESTS}").split(' '));
        command
    };
    primary.run("SETRANGE key:__rand_int__ 999999 x").await;
    compare_cpu(&mut table, "µs of CPU per GET of 1 MB", contenders.into(), LARGE_REQUESTS, large)
        .await;
    compare_idle_memory(&mut table, &contenders, IDLE, async |port| {
        let mut client = RedisClient::connect(port).await;
        client.call("GET key").await;
        client
    })
    .await;
    watch_memory(
        &mut table,
        "MiB more while a value of 1 GB is set and got",
        &listener,
        pass_value(listener.port),
    )
    .await;
    primary.run("FLUSHALL").await;

    let replicas = [primary.replica().await, primary.replica().await];
    for replica in &replicas {
        observers.push(cluster.observe(replica.port, "--protocol redis").await);
    }
    let listener = cluster.listener("--protocol redis --threads 1 --role replica").await;
    let mut client = RedisClient::connect(listener.port).await;
    client.call("HELLO 3 SETNAME me; SELECT 1").await;
    time_moves(&mut table, &cluster, async || client.server().await).await;
    table
}

async fn pass_value(port: u16) {
    let mut stream = bare::connect(port).await;
    let header = format!("${GIGABYTE}\r\n");
    stream.write_all(format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n{header}").as_bytes()).await.unwrap();
    tokio::io::copy(&mut tokio::io::repeat(b'x').take(GIGABYTE), &mut stream).await.unwrap();
    stream.write_all(b"\r\nGET k\r\n").await.unwrap();
    let length = "+OK\r\n\r\n".len() as u64 + header.len() as u64 + GIGABYTE;
    assert_eq!(
        tokio::io::copy(&mut stream.take(length), &mut tokio::io::sink()).await.unwrap(),
        length
    );
}
