//! Small requests on sessions that are already open.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use zklb_client::{Address, Client};
use zklb_testkit::Cluster;

use crate::bare;
use crate::haproxy::HaProxy;
use crate::table::{ROUNDS, Table};

const SESSIONS: usize = 50;
const SPAN: Duration = Duration::from_secs(2);

pub async fn run() -> Table {
    let mut table = Table::new("requests: 64 bytes each way, 50 sessions, one server");
    let cluster = Cluster::start(1).await;
    let (servers, floor) = (cluster.servers(1).await, bare::start().await);
    let proxy = HaProxy::plain(&servers).await;
    for _ in 0..ROUNDS {
        for (measure, depth) in [("requests a second", 1), ("requests a second, 64 deep", 64)] {
            table.add(measure, "zklb", framed(servers[0].address(), depth).await);
            table.add(measure, "zklb through HAProxy", framed(proxy.address.clone(), depth).await);
        }
        table.add("requests a second", "bare tokio echo", unframed(floor.port).await);
    }
    table
}

async fn framed(address: Address, depth: usize) -> f64 {
    let (client, mut sessions) = (Client::new(vec![address]), Vec::new());
    for _ in 0..SESSIONS {
        sessions.push(client.connect().await.unwrap());
    }
    rate(sessions, |session, until| async move {
        let (mut replies, mut answered) = (VecDeque::new(), 0);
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

async fn rate<C, Work>(connections: Vec<C>, work: impl Fn(C, Instant) -> Work) -> f64
where
    Work: Future<Output = u64> + Send + 'static,
{
    let began = Instant::now();
    let tasks: JoinSet<_> = connections.into_iter().map(|one| work(one, began + SPAN)).collect();
    tasks.join_all().await.iter().sum::<u64>() as f64 / began.elapsed().as_secs_f64()
}
