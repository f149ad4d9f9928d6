//! What a drain of a few streams costs a relay that has many others.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use zklb_localzk::free_port;
use zklb_testkit::procfs::thread_time;
use zklb_testkit::{Cluster, Process, Upgradable, forwarder_table};

use super::script::{Script, listen};
use crate::effort::rounds;
use crate::sessions::free_ports_at_once;
use crate::table::Table;

const DRAINED: usize = 100;
const FLAGS: &str = "--protocol mqtt --check-tcp";
/// Long enough for a new stream's keepalive to have been set.
const SETTLING: Duration = Duration::from_secs(2);

pub async fn run() -> Table {
    let mut table = Table::new("zklb drain moves 100 MQTT clients");
    free_ports_at_once();
    let mut cluster = Cluster::start(1).await;
    for _ in rounds(5) {
        for (who, others) in [("beside 8,000 others", 8000), ("alone", 0)] {
            cluster.name = format!("drain-{}", fastrand::u32(..));
            table.add("ms of a listener's CPU", who, in_listener(&cluster, others).await);
            cluster.name = format!("drain-{}", fastrand::u32(..));
            table.add(
                "ms of the CPU of an agent's forwarders",
                who,
                in_agent(&cluster, others).await,
            );
        }
    }
    table
}

async fn in_listener(cluster: &Cluster, others: usize) -> f64 {
    let (staying, _first) = broker().await;
    let (leaving, _second) = broker().await;
    let _observer = cluster.observe(leaving, FLAGS).await;
    let listener = cluster.listener("--protocol mqtt").await;
    let drained = open(listener.port, DRAINED).await;
    // The weight sends all the others there.
    let _observer = cluster.observe(staying, &format!("{FLAGS} --weight 1000")).await;
    sleep(SETTLING).await;
    let _others = open(listener.port, others).await;
    drain(cluster, leaving, drained, &listener).await
}

async fn in_agent(cluster: &Cluster, others: usize) -> f64 {
    let (program, _broker) = broker().await;
    let [staying, leaving] = [(); 2].map(|()| free_port().unwrap());
    let role = |port| {
        forwarder_table(&cluster.name, port, program)
            + "plain = true\nprotocol = \"mqtt\"\ncheck-tcp = true\n"
    };
    let agent = Upgradable::agent(cluster, &(role(staying) + &role(leaving))).await;
    cluster.has_children(&cluster.folder(), 2).await;
    let drained = open(leaving, DRAINED).await;
    let _others = open(staying, others).await;
    drain(cluster, leaving, drained, &agent).await
}

async fn broker() -> (u16, AbortOnDropHandle<()>) {
    let (port, socket) = listen().await;
    (port, AbortOnDropHandle::new(tokio::spawn(Script::mqtt(0).serve(socket))))
}

async fn open(port: u16, count: usize) -> Vec<TcpStream> {
    let script = Script::mqtt(0);
    let mut streams = Vec::new();
    for _ in 0..count {
        streams.push(script.play(port, 0).await);
    }
    streams
}

/// The milliseconds of CPU that `relay` uses until all `streams` have had their goodbyes.
async fn drain(cluster: &Cluster, server: u16, streams: Vec<TcpStream>, relay: &Process) -> f64 {
    sleep(SETTLING).await;
    let before = thread_time(relay);
    cluster.zklb(&format!("drain 127.0.0.1:{server}")).await.unwrap();
    let hang_up = async |mut stream: TcpStream| stream.read_to_end(&mut Vec::new()).await.unwrap();
    join_all(streams.into_iter().map(hang_up)).await;
    (thread_time(relay) - before).as_secs_f64() * 1e3
}
