//! What following a protocol's frames costs a forwarder, beside one that relays the same bytes blindly.

use futures_util::future::join_all;
use tonic::transport::server::TcpIncoming;
use zklb_testkit::Cluster;
use zklb_testkit::procfs::thread_time;
use zklb_testkit::stock::serve_tonic;

use super::script::{Script, listen};
use super::tonic_client::{call, channel};
use crate::effort::rounds;
use crate::table::Table;

/// The contenders are within a few percent of each other, which only many short rounds resolve.
const ROUNDS: u32 = 21;

/// On each connection, one small request after another is answered with one message.
#[derive(Clone, Copy)]
struct Load {
    unit: &'static str,
    connections: u32,
    requests: u32,
    reply_size: usize,
}

const SMALL: Load =
    Load { unit: "request with 64 B in reply", connections: 50, requests: 100, reply_size: 64 };
const MEDIUM: Load =
    Load { unit: "reply of 100 kB", connections: 4, requests: 100, reply_size: 100_000 };
const BULK: Load =
    Load { unit: "reply of 1 MB", connections: 1, requests: 100, reply_size: 1_000_000 };

pub async fn run() -> Table {
    let mut table = Table::new("a forwarder's one thread, behind a listener");
    let cluster = Cluster::start(1).await;
    for load in [SMALL, MEDIUM, BULK] {
        let (port, socket) = listen().await;
        tokio::spawn(serve_tonic(port, TcpIncoming::from(socket).with_nodelay(Some(true))));
        compare(&mut table, &cluster, "grpc", load, port, async |port| {
            let channel = channel(port);
            for _ in 0..load.requests {
                call(&channel, "/test.Load/Fill", load.reply_size.to_string()).await.unwrap();
            }
        })
        .await;

        for (protocol, script) in [
            ("http2", Script::http2(load.reply_size)),
            ("websocket", Script::websocket(load.reply_size)),
            ("mqtt", Script::mqtt(load.reply_size)),
        ] {
            let (port, socket) = listen().await;
            tokio::spawn(script.clone().serve(socket));
            let client = async |port| drop(script.play(port, load.requests).await);
            compare(&mut table, &cluster, protocol, load, port, client).await;
        }
    }
    table
}

/// `client` makes the requests of one connection, to the port that it is given.
async fn compare(
    table: &mut Table,
    cluster: &Cluster,
    protocol: &str,
    load: Load,
    program: u16,
    client: impl AsyncFn(u16),
) {
    let mut contenders = Vec::new();
    for (who, flags) in [("--protocol", &*format!("--protocol {protocol}")), ("without", "")] {
        let common = format!("--service relay-{} --threads 1", fastrand::u32(..));
        let flags = format!("{common} {flags} --check-tcp --check-interval 1h");
        let forwarder = cluster.forward(program, &flags).await;
        contenders.push((who, forwarder, cluster.listener(&common).await));
    }
    let measure = format!("{protocol}: µs of CPU per {}", load.unit);
    for _ in rounds(ROUNDS) {
        for (who, forwarder, listener) in &contenders {
            let before = thread_time(forwarder);
            join_all((0..load.connections).map(|_| client(listener.port))).await;
            let used = thread_time(forwarder).saturating_sub(before).as_secs_f64();
            table.add(&measure, who, used * 1e6 / f64::from(load.connections * load.requests));
        }
        contenders.reverse();
    }
    // A forwarder that took the bytes for another protocol would not have followed them.
    for (_, forwarder, _) in &contenders {
        assert!(!forwarder.stderr().contains("WARN"), "{}", forwarder.stderr());
    }
}
