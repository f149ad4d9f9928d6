//! An agent of the last release hands over to today's. `scripts/test-upgrade` provides its binary and runs this.

use std::env;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use zklb_localzk::free_port;
use zklb_testkit::Pace::{Backlogged, Bulk, Closed, Idle, Stalled, Trickle};
use zklb_testkit::{
    Cluster, Process, Traffic, Upgradable, forwarder_table, in_time, listener_table,
    without_settings,
};

use super::{TwoHops, assert_record_held, publishes, watch_record};
use crate::departures::{GOAWAY, SETTINGS, receives};

/// The client's preface, and a request on stream 1 that has no body.
const CALL: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x01\x05\0\0\0\x01";
/// An empty DATA frame that ends stream 1.
const END_OF_ANSWER: &[u8] = b"\0\0\0\0\x01\0\0\0\x01";
/// The GOAWAY that names stream 1 as the last.
const LAST_GOAWAY: &[u8] = b"\0\0\x08\x07\0\0\0\0\0\0\0\0\x01\0\0\0\0";

fn released_zklb() -> Command {
    let folder =
        env::var_os("RELEASED_BINARIES").expect("run this by scripts/check-release upgrade");
    without_settings(Command::new(Path::new(&folder).join("zklb")))
}

/// A DATA frame of stream 1 whose payload looks like frames, so that a relay which has lost its place goes wrong.
fn data_frame() -> Vec<u8> {
    let payload = SETTINGS.repeat(20_000);
    [&(payload.len() as u32).to_be_bytes()[1..], b"\0\0\0\0\0\x01", &payload].concat()
}

/// Both ends of an HTTP/2 connection that has one call open.
struct Connection {
    client: TcpStream,
    server: TcpStream,
}

impl Connection {
    async fn open(listener: u16, program: &TcpListener) -> Self {
        let mut client = TcpStream::connect(("127.0.0.1", listener)).await.unwrap();
        client.write_all(CALL).await.unwrap();
        let (mut server, _) = in_time("the connection", program.accept()).await.unwrap();
        receives(&mut server, CALL).await;
        let mut connection = Self { client, server };
        connection.download(SETTINGS).await;
        connection
    }

    /// Has the server send `bytes`, which must be the next that the client reads.
    async fn download(&mut self, bytes: &[u8]) {
        let (sent, ()) =
            tokio::join!(self.server.write_all(bytes), receives(&mut self.client, bytes));
        sent.unwrap();
    }
}

#[tokio::test]
#[ignore = "it needs the binary of the last release, so scripts/check-release runs it"]
async fn an_agent_of_the_last_release_hands_over_its_streams_even_within_a_frame() {
    let cluster = Cluster::shared().await;
    let mut traffic = Traffic::start();
    let program = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let program_port = program.local_addr().unwrap().port();
    let [listener, forwarder, plain_listener] = [(); 3].map(|()| free_port().unwrap());
    let plain_service = format!("{}-plain", cluster.name);
    let config = [
        "connect-timeout = '1m'\ncheck-timeout = '1m'\n",
        &listener_table(&plain_service, plain_listener),
        &forwarder_table(&plain_service, 0, traffic.port),
        &listener_table(&cluster.name, listener),
        &forwarder_table(&cluster.name, forwarder, program_port),
        "protocol = 'http2'\nno-rebalance = true\n",
    ];
    let mut agent = Upgradable::agent_by(released_zklb(), &cluster, &config.concat()).await;

    let mix = [(2, Bulk, Bulk), (20, Idle, Idle), (1, Backlogged, Stalled), (1, Trickle, Closed)];
    traffic.open(plain_listener, &mix).await;
    // The upgrade comes between two frames, within a frame's header, and within two payloads.
    let frame = data_frame();
    let mut connections = Vec::new();
    for sent in [0, 4, 100_000, 100_004] {
        let mut connection = Connection::open(listener, &program).await;
        connection.download(&frame[..sent]).await;
        connections.push((connection, &frame[sent..]));
    }
    publishes(&cluster, forwarder, 4).await;
    let record = watch_record(&cluster, 4).await;

    // The test plays the program, and answers no check in HTTP/2.
    agent.configure(&(config.concat() + "check-tcp = true\n"));
    // Each stream passes through the agent twice.
    assert_eq!(agent.upgrade().await, 2 * (traffic.streams() + 4));
    traffic.flows("after the upgrade").await;
    let (mut unfinished, its_rest) = connections.pop().unwrap();
    for (connection, rest) in &mut connections {
        connection.download(rest).await;
    }
    assert_record_held(record).await;

    let _spare = cluster.forward(program_port, "--protocol http2 --check-tcp").await;
    cluster.zklb(&format!("drain 127.0.0.1:{forwarder} --force")).await.unwrap();
    let mut connections = Vec::from_iter(connections.into_iter().map(|(connection, _)| connection));
    for connection in &mut connections {
        receives(&mut connection.client, GOAWAY).await;
    }
    // The last connection has been asked to leave by now, and its GOAWAY must wait for the end of its frame.
    sleep(Duration::from_secs(1)).await;
    unfinished.download(its_rest).await;
    receives(&mut unfinished.client, GOAWAY).await;
    connections.push(unfinished);

    // The last GOAWAY shows that the successor knows of the call which was opened before its time.
    for mut connection in connections {
        connection.download(END_OF_ANSWER).await;
        receives(&mut connection.client, LAST_GOAWAY).await;
        assert_eq!(in_time("the end", connection.client.read(&mut [0])).await.unwrap(), 0);
    }
    traffic.finish().await;
}

#[tokio::test]
#[ignore = "it needs the binary of the last release, so scripts/check-release runs it"]
async fn an_agent_of_the_last_release_takes_all_streams_back() {
    let cluster = Cluster::shared().await;
    let mut traffic = Traffic::start();
    let TwoHops { mut agent, listener, .. } = TwoHops::start(&cluster, traffic.port).await;
    traffic.open(listener, &[(2, Bulk, Bulk), (148, Idle, Idle)]).await;

    let mut released = released_zklb();
    released.args(agent.command().get_args()).arg("--control").arg(agent.control());
    let successor = Process::spawn(&mut released);
    successor.logs("took over 300 streams").await;
    assert!(agent.exit().await.success());
    traffic.flows("after the downgrade").await;
    traffic.finish().await;
}
