//! Clients, servers and locks of one process on one ZooKeeper session.

use std::time::Duration;

use zklb_client::{Client, Config, Service};
use zklb_lock::{Error, Locks};
use zklb_server::{Request, Server};
use zklb_testkit::{Cluster, Fault, Proxy, TestServer, eventually, eventually_eq, in_time};

async fn serve(service: &Service) -> TestServer {
    let echo = |request: Request| async { Ok(request.into_payload()) };
    TestServer::with(Server::builder().register(service.clone()), move |_| echo).await
}

async fn sessions(cluster: &Cluster) -> u64 {
    // The test's own session is not counted.
    cluster.observer().await;
    cluster.metric("zk_global_sessions").await - 1
}

#[tokio::test]
async fn they_share_one_session_and_each_that_closes_takes_only_its_own_nodes_along() {
    let cluster = Cluster::start(1).await;
    let zk = Config::new(cluster.zk.parse().unwrap()).shared();
    let service = Service::on(zk.clone(), &cluster.name).unwrap();
    let server = serve(&service).await;
    let client = Client::new(service.clone());
    let closing = Locks::open(zk.clone());
    let staying = Locks::open(zk.clone());
    client.connect().await.unwrap().call("hi").await.unwrap();
    let lost = closing.mutex("/lost").unwrap().lock().await.unwrap();
    let kept = staying.mutex("/kept").unwrap().lock().await.unwrap();
    let heir = staying.mutex("/lost").unwrap();
    let heir = tokio::spawn(async move { heir.lock().await });
    let waiter = closing.mutex("/kept").unwrap();
    let waiter = tokio::spawn(async move { waiter.lock().await });
    cluster.has_children("/kept", 2).await;
    assert_eq!(sessions(&cluster).await, 1);

    closing.close().await;
    assert!(!lost.is_held() && kept.is_held());
    in_time("the loss", lost.lost()).await;
    assert_eq!(waiter.await.unwrap().unwrap_err(), Error::Closed);
    let heir = in_time("the next holder", heir).await.unwrap().unwrap();
    cluster.has_children("/kept", 1).await;

    client.close().await;
    assert_eq!(cluster.records().await.len(), 1);
    server.stop.cancel();
    server.task.await.unwrap();
    cluster.has_children(&cluster.folder(), 0).await;
    assert!(kept.is_held() && heir.is_held());

    drop((client, closing, staying, lost, kept, heir));
    eventually_eq("the sessions", 0, async || sessions(&cluster).await).await;
    let _again = Locks::open(zk.clone()).mutex("/kept").unwrap().lock().await.unwrap();
    let _apart = Locks::open(zk.session_timeout(Duration::from_secs(9)))
        .mutex("/lost")
        .unwrap()
        .lock()
        .await
        .unwrap();
    assert_eq!(sessions(&cluster).await, 2);
}

#[tokio::test]
async fn after_a_reconnect_no_lock_clears_away_the_nodes_of_the_others() {
    let cluster = Cluster::start(1).await;
    let proxy = Proxy::start(cluster.ensemble.nodes()[0].port());
    let zk = Config::new(proxy.address().parse().unwrap())
        .session_timeout(Duration::from_secs(20))
        .shared();
    let _server = serve(&Service::on(zk.clone(), &cluster.name).unwrap()).await;
    let one = Locks::open(zk.clone());
    let two = Locks::open(zk);
    let guards = [
        one.mutex("/one").unwrap().lock().await.unwrap(),
        two.mutex("/two").unwrap().lock().await.unwrap(),
    ];
    cluster.has_children(&cluster.folder(), 1).await;
    let created = cluster.records().await[0].1.czxid;

    proxy.abandon(Fault::Reset);
    // On the new connection, each `Locks` sweeps its stale nodes before it takes this lock.
    for locks in [&one, &two, &one, &two] {
        locks.mutex("/after").unwrap().lock().await.unwrap().release().await.unwrap();
    }
    eventually("the same record", async || {
        cluster.records().await.first().is_some_and(|it| it.1.czxid == created)
    })
    .await;
    assert_eq!(
        (cluster.children("/one").await.len(), cluster.children("/two").await.len()),
        (1, 1)
    );
    assert!(guards.iter().all(zklb_lock::Guard::is_held));
}
