//! Small requests on sessions that are already open.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tonic::transport::Channel;
use zklb_client::{Client, Session};
use zklb_testkit::stock::tonic_client::{call, channel};
use zklb_testkit::{Cluster, WorkServer};

use crate::bare;
use crate::effort::rounds;
use crate::fleet::open;
use crate::haproxy::HaProxy;
use crate::table::Table;

const SESSIONS: usize = 50;
const SINGLY: &str = "requests a second";
const DEEP: &str = "requests a second, pipelined 64 deep";
const SPAN: Duration = Duration::from_secs(1);

pub async fn run() -> Table {
    let mut table = Table::new("64 bytes each way, 50 sessions, one server");
    let cluster = Cluster::start(1).await;
    let servers = cluster.servers(1).await;
    let floor = bare::start().await;
    let tonic = bare::start_tonic().await;
    let proxy = HaProxy::plain(&servers).await;
    let [direct, proxied] =
        [servers[0].address(), proxy.address.clone()].map(|to| Client::new(vec![to]));
    let concurrent_server = WorkServer::unregistered("--concurrency 64").await;
    let concurrent = Client::new(vec![concurrent_server.address()]);
    for _ in rounds(15) {
        table.add(SINGLY, "zklb", framed(&direct, 1).await);
        table.add(SINGLY, "zklb, concurrent", framed(&concurrent, 1).await);
        table.add(SINGLY, "bare tokio echo", unframed(floor.port).await);
        table.add(SINGLY, "zklb through HAProxy", framed(&proxied, 1).await);
        table.add(SINGLY, "tonic", unary(tonic.port, 1).await);
        table.add(DEEP, "zklb", framed(&direct, 64).await);
        table.add(DEEP, "zklb, concurrent", framed(&concurrent, 64).await);
        table.add(DEEP, "zklb through HAProxy", framed(&proxied, 64).await);
        table.add(DEEP, "tonic", unary(tonic.port, 64).await);
        table.add(DEEP, "zklb, one at a time", framed(&direct, 1).await);
    }
    table
}

pub async fn framed(client: &Client, depth: usize) -> f64 {
    pipelined(open(client, SESSIONS).await, depth).await
}

/// The requests a second with so many under way on each session.
pub async fn pipelined(sessions: Vec<Session>, depth: usize) -> f64 {
    rate(sessions, |session, until| async move {
        let mut replies = VecDeque::new();
        let mut answered = 0;
        while Instant::now() < until {
            while replies.len() < depth {
                replies.push_back(session.send(&[0; 64][..]).await);
            }
            replies.pop_front().unwrap().await.unwrap();
            answered += 1;
        }
        answered
    })
    .await
}

/// Unary calls with 64 bytes in reply, so many at once on each channel.
async fn unary(port: u16, depth: usize) -> f64 {
    let channels = Vec::from_iter((0..SESSIONS).map(|_| channel(port)));
    let fill =
        async |channel: &Channel| call(channel, "/test.Load/Fill", "64".into()).await.unwrap();
    futures_util::future::join_all(channels.iter().map(fill)).await;
    let callers = channels.into_iter().flat_map(|channel| vec![channel; depth]).collect();
    rate(callers, |channel, until| async move {
        let mut answered = 0;
        while Instant::now() < until {
            call(&channel, "/test.Load/Fill", "64".into()).await.unwrap();
            answered += 1;
        }
        answered
    })
    .await
}

async fn unframed(port: u16) -> f64 {
    let streams = futures_util::future::join_all((0..SESSIONS).map(|_| bare::connect(port))).await;
    rate(streams, |mut stream, until| async move {
        let mut answered = 0;
        while Instant::now() < until {
            bare::echo(&mut stream).await;
            answered += 1;
        }
        answered
    })
    .await
}

/// Runs `work` on each connection at once, and returns the units that they do in a second.
pub async fn rate<C, Work>(connections: Vec<C>, work: impl Fn(C, Instant) -> Work) -> f64
where
    Work: Future<Output = u64> + Send + 'static,
{
    let began = Instant::now();
    let tasks: JoinSet<_> = connections.into_iter().map(|one| work(one, began + SPAN)).collect();
    tasks.join_all().await.iter().sum::<u64>() as f64 / began.elapsed().as_secs_f64()
}
