//! `--control`: a second process takes over the sockets and the streams of the first.

mod failures;
mod programs;
mod released;
mod retired;
mod state;

use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;
use zklb_localzk::free_port;
use zklb_testkit::Pace::{Backlogged, Bulk, Closed, Idle, Stalled, Trickle};
use zklb_testkit::procfs::pipes_and_others;
use zklb_testkit::{Cluster, Traffic, Upgradable, eventually_eq, forwarder_table, listener_table};

/// The empty pipes that a relay keeps for later have this many ends.
const SPARE_PIPE_ENDS: usize = 16;

/// An agent with a listener and a forwarder, so that each stream passes through it twice.
struct TwoHops<'a> {
    agent: Upgradable<'a>,
    config: String,
    listener: u16,
    forwarder: u16,
}

impl<'a> TwoHops<'a> {
    async fn start(cluster: &'a Cluster, program: u16) -> Self {
        let [listener, forwarder] = [(); 2].map(|()| free_port().unwrap());
        let config = listener_table(&cluster.name, listener)
            + "connect-timeout = \"1m\"\n"
            + &forwarder_table(&cluster.name, forwarder, program)
            + "check-timeout = \"1m\"\n";
        let agent = Upgradable::agent(cluster, &config).await;
        publishes(cluster, forwarder, 0).await;
        Self { agent, config, listener, forwarder }
    }
}

/// Waits until the only record is that of `port`, with `count` connections.
async fn publishes(cluster: &Cluster, port: u16, count: u32) {
    eventually_eq("the record", [(port, count)], async || cluster.published().await).await;
}

/// Reads the only record at each change. It ends, with the reason, if that is missing or counts under `least`.
async fn watch_record(cluster: &Cluster, least: u32) -> AbortOnDropHandle<String> {
    let zk = cluster.observer().await;
    let folder = cluster.folder();
    let path = format!("{folder}/{}", cluster.children(&folder).await[0]);
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            let (data, _, watcher) = match zk.get_and_watch_data(&path).await {
                Ok(found) => found,
                Err(error) => return format!("cannot read the record: {error}"),
            };
            let record: Value = serde_json::from_slice(&data).unwrap();
            if record["zklb"]["connections"].as_u64() < Some(least.into())
                || record["enabled"] == false
            {
                return format!("the record was {record}");
            }
            watcher.changed().await;
        }
    }))
}

async fn assert_record_held(watch: AbortOnDropHandle<String>) {
    assert!(!watch.is_finished(), "{}", watch.await.unwrap());
}

#[tokio::test]
async fn a_thousand_streams_and_new_connections_are_unharmed_by_twenty_upgrades() {
    let cluster = Cluster::shared().await;
    let mut traffic = Traffic::start();
    let TwoHops { mut agent, listener, forwarder, .. } =
        TwoHops::start(&cluster, traffic.port).await;
    let (pipes, others) = pipes_and_others(&agent);
    let mix = [
        (4, Bulk, Bulk),
        (2, Bulk, Closed),
        (2, Closed, Bulk),
        (10, Trickle, Trickle),
        (3, Trickle, Closed),
        (3, Closed, Trickle),
        (100, Idle, Closed),
        (100, Closed, Idle),
        (769, Idle, Idle),
        // Few, because the kernel buffers tens of megabytes for each.
        (1, Backlogged, Backlogged),
        (2, Stalled, Stalled),
        (1, Stalled, Trickle),
        (1, Trickle, Stalled),
        (1, Stalled, Closed),
        (1, Closed, Stalled),
    ];
    traffic.open(listener, &mix).await;
    // A stream that its server has ended is no load.
    let load = 1000 - 106;
    publishes(&cluster, forwarder, load).await;
    let record = watch_record(&cluster, load).await;

    traffic.start_arrivals(listener, 200);
    for upgrade in 1..=20 {
        let taken = agent.upgrade().await;
        assert!(taken >= 2000, "upgrade {upgrade} took over {taken} streams");
        traffic.flows(&format!("after upgrade {upgrade}")).await;
    }
    traffic.stop_arrivals().await;
    publishes(&cluster, forwarder, load).await;
    assert_record_held(record).await;

    traffic.finish().await;
    publishes(&cluster, forwarder, 0).await;
    eventually_eq("(leaked pipe ends, other leaked descriptors)", (0, 0), async || {
        let now = pipes_and_others(&agent);
        (now.0.saturating_sub(pipes + SPARE_PIPE_ENDS), now.1.saturating_sub(others))
    })
    .await;
    assert!(agent.is_running());
}

/// The port at the end of the first line that has `text`.
async fn logged_port(process: &Upgradable<'_>, text: &str) -> u16 {
    // A process may say that it is ready before it has logged its addresses.
    process.logs(text).await;
    let log = process.stderr();
    let address = log.split_once(text).unwrap().1.split_once(':').unwrap().1;
    address.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn the_two_commands_are_upgraded_at_once_and_keep_the_ports_that_the_kernel_chose() {
    let cluster = Cluster::shared().await;
    let mut traffic = Traffic::start();
    let flags = format!("--forward {} --port 0 --admin 0 --check-timeout 1m", traffic.port);
    let mut forwarder = Upgradable::start(&cluster, "work-server", &flags).await;
    let flags = "--listen 0 --admin 0 --connect-timeout 1m";
    let mut listener = Upgradable::start(&cluster, "client-runner", flags).await;
    let ports = async |process: &Upgradable<'_>| {
        [
            logged_port(process, "listening on ").await,
            logged_port(process, "metrics at http://").await,
        ]
    };
    let first = [ports(&listener).await, ports(&forwarder).await];
    let [[front, _], [port, admin]] = first;

    let mix = [(1, Bulk, Closed), (1, Trickle, Stalled), (1, Backlogged, Idle), (1, Closed, Idle)];
    traffic.open(front, &mix).await;
    publishes(&cluster, port, 3).await;
    let record = watch_record(&cluster, 3).await;
    traffic.start_arrivals(front, 200);
    for _ in 0..3 {
        tokio::join!(listener.upgrade(), forwarder.upgrade());
        assert_eq!([ports(&listener).await, ports(&forwarder).await], first);
        traffic.flows("after both upgrades").await;
    }
    traffic.stop_arrivals().await;
    let sessions = async || zklb_testkit::http::metric(admin, "zklb_server_sessions", &[]).await;
    eventually_eq("the forwarder's gauge", 3.0, sessions).await;
    assert_record_held(record).await;
    traffic.finish().await;
}
