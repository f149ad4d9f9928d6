//! The join of two servers, with framed sessions.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval, sleep};
use zklb_client::{Address, Client, Session};
use zklb_localzk::free_port;
use zklb_server::{Balance, Bytes, Server};
use zklb_testkit::Cluster;
use zklb_testkit::stock::Call;

use super::{Contender, SAMPLE, SETTLING, highest_over_mean, unequal_rates};

type Calls = Arc<Mutex<Vec<Call>>>;

pub(super) async fn join(contender: Contender) -> (f64, usize) {
    let cluster = Cluster::shared().await;
    let ports = [(); 3].map(|()| free_port().unwrap());
    let mut tasks = JoinSet::new();
    tasks.spawn(serve(&cluster, contender, ports[0]).await);
    let (client, _proxy) = match contender.is_zklb() {
        true => (Client::new(cluster.service()), None),
        false => {
            let (port, proxy) = contender.front(&cluster, "", &ports).await;
            let address: Address = format!("127.0.0.1:{port}").parse().unwrap();
            (Client::new(vec![address]), Some(proxy))
        }
    };
    let calls = Calls::default();
    for (number, rate) in unequal_rates().into_iter().enumerate() {
        tasks.spawn(call(client.connect().await.unwrap(), number, rate, calls.clone()));
    }
    sleep(SAMPLE).await;
    tasks.extend(join_all(ports[1..].iter().map(|port| serve(&cluster, contender, *port))).await);
    sleep(SETTLING).await;
    let before = calls.lock().len();
    sleep(SAMPLE).await;
    let calls = calls.lock();
    (highest_over_mean(&calls[before..], &ports), calls.iter().filter(|it| it.server == 0).count())
}

/// A server that takes 10 ms for a request, and answers with its port.
async fn serve(
    cluster: &Cluster,
    contender: Contender,
    port: u16,
) -> impl Future<Output = ()> + use<> {
    let balance = if contender == Contender::Work { Balance::Work } else { Balance::Connections };
    let settings = Server::builder().register(cluster.service()).stateless(true).balance(balance);
    let handler = move |_| async move {
        sleep(Duration::from_millis(10)).await;
        Ok(Bytes::from_owner(port.to_be_bytes()))
    };
    settings.bind(port).await.unwrap().serve(move |_| handler, std::future::pending())
}

async fn call(session: Session, client: usize, rate: u32, calls: Calls) {
    let period = Duration::from_secs(1) / rate;
    sleep(period.mul_f64(fastrand::f64())).await;
    let mut turns = interval(period);
    loop {
        turns.tick().await;
        let began = Instant::now();
        let reply = session.call("").await;
        let server = reply.map_or(0, |port| u16::from_be_bytes([port[0], port[1]]));
        calls.lock().push(Call { client, server, took: began.elapsed() });
    }
}
