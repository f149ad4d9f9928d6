//! A gRPC fleet grows and is restarted, under each client library and each way of balancing it.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until};
use zklb_testkit::stock::{Clients, Fleet, StockServer};
use zklb_testkit::{Cluster, spread};

use super::{tonic_client, until_level};
use crate::effort::effort;
use crate::table::Table;

const CHANNELS: u32 = 60;
const MAX_AGE: Duration = Duration::from_secs(8);
/// Outlasts [`MAX_AGE`], the tenth by which grpcio varies it, and the pause before a channel's next call.
const WINDOW: Duration = Duration::from_secs(10);
const RECONNECTS: &str = "reconnects once a server is added, in 10 s or until level";

#[derive(Clone, Copy)]
enum Balancer {
    /// A listener in front of forwarders with `--protocol`.
    Listener,
    /// A listener with `--protocol`, in front of programs that have only observers.
    Observers,
    /// `--plain` forwarders, behind HAProxy with this algorithm. Its `random` takes the less loaded of two
    /// servers, whereas `random(1)` ignores load.
    Plain(&'static str),
    /// With `balance leastconn`.
    HaProxy,
    /// The same, and the servers have a maximum connection age.
    MaxAge,
}

type Library = fn(u16, u32) -> Clients;

pub async fn run() -> Table {
    use Balancer::*;
    let mut table = Table::new("60 channels; 3 grpcio servers become 4, and each is restarted");
    let contenders: [(_, _, Library); _] = [
        ("zklb, grpcio", Listener, Clients::grpcio),
        ("zklb, Java", Listener, Clients::grpc_java),
        ("zklb, Go", Listener, |port, count| Clients::go(port, count, "grpc")),
        ("zklb, tonic", Listener, tonic_client::mixed),
        ("listener --protocol, observers, grpcio", Observers, Clients::grpcio),
        ("zklb --plain, grpcio", Plain("random"), Clients::grpcio),
        ("zklb --plain, Java", Plain("random"), Clients::grpc_java),
        ("zklb --plain, tonic", Plain("random"), tonic_client::mixed),
        ("--plain, random(1), grpcio", Plain("random(1)"), Clients::grpcio),
        ("HAProxy, grpcio", HaProxy, Clients::grpcio),
        ("age of 8 s, grpcio", MaxAge, Clients::grpcio),
    ];
    let cluster = Cluster::start(1).await;
    // Two at a time, since each mostly waits.
    for pair in contenders.chunks(2) {
        let deploys =
            pair.iter().map(|&(_, balancer, library)| deploy(&cluster, balancer, library));
        for ((who, ..), samples) in pair.iter().zip(join_all(deploys).await) {
            samples.into_iter().for_each(|(measure, sample)| table.add(measure, who, sample));
        }
    }
    table.add(RECONNECTS, "the fewest possible", (CHANNELS / 4).into());
    table
}

async fn deploy(
    cluster: &Cluster,
    balancer: Balancer,
    library: Library,
) -> Vec<(&'static str, f64)> {
    let service = format!("--service grpc-{}", fastrand::u32(..));
    let protocol = format!("{service} --protocol grpc");
    let plain = format!("{protocol} --plain");
    let grpcio = StockServer::Grpcio;
    let mut fleet = match balancer {
        Balancer::Listener => Fleet::start(cluster, grpcio, 3, Some(&protocol)).await,
        Balancer::Observers => Fleet::observed(cluster, grpcio, 3, &service).await,
        Balancer::Plain(_) => Fleet::start(cluster, grpcio, 3, Some(&plain)).await,
        Balancer::HaProxy => Fleet::start(cluster, grpcio, 3, None).await,
        Balancer::MaxAge => {
            Fleet::start(cluster, StockServer::GrpcioWithMaxAge(MAX_AGE), 3, None).await
        }
    };
    let has_sidecars = !matches!(balancer, Balancer::HaProxy | Balancer::MaxAge);
    let patience = if has_sidecars { WINDOW * 2 } else { WINDOW };
    let (listener, haproxy) = match balancer {
        Balancer::Listener => (Some(cluster.listener(&service).await), None),
        Balancer::Observers => (Some(cluster.listener(&protocol).await), None),
        Balancer::Plain(balance) => (None, Some(fleet.haproxy(balance, "").await)),
        _ => (None, Some(fleet.haproxy("leastconn", "").await)),
    };
    let port = listener.as_ref().map(|it| it.port).or(haproxy.as_ref().map(|it| it.port));
    let mut clients = library(port.unwrap(), CHANNELS);
    clients.arrive(fleet.ports()).await;
    until_level(&clients, fleet.ports(), patience).await;
    // Channels that were asked to leave while the others arrived have yet to come back.
    sleep(Duration::from_secs(2)).await;

    let mut samples = Vec::new();
    let mut uneven = 0.0;
    let at_start = clients.connections();
    let mut watch = async |measure, fleet: &Fleet<'_>| {
        match until_level(&clients, fleet.ports(), patience).await {
            Some(seconds) => samples.push((measure, seconds)),
            None => uneven += 1.0,
        }
        let gap = spread(&clients.counts(fleet.ports()));
        samples.push(("most minus fewest after each change", gap.into()));
    };
    fleet.add().await;
    let added = Instant::now();
    watch("s until level, once a server is added", &fleet).await;
    sleep_until(added + WINDOW).await;
    let before_restarts = clients.connections();
    for index in 0..effort(4, 1) {
        fleet.restart(index, &clients).await;
        watch("s until level, once a server is back", &fleet).await;
    }
    let succeeded = clients.finish().await;
    samples.extend([
        ("changes that were left uneven", uneven),
        (RECONNECTS, (before_restarts - at_start) as f64),
        ("reconnects in all the restarts", (clients.connections() - before_restarts) as f64),
        ("calls that failed", clients.failures().len() as f64),
        ("calls that succeeded", succeeded.into()),
    ]);
    samples
}
