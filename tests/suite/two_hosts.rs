//! Servers and clients on different hosts, each of which is a network namespace.

mod access;
mod databases;
mod guide;
mod loopback;
mod python;
mod quick_starts;

use zklb_testkit::Namespace;

#[tokio::test]
async fn each_host_has_a_loopback_of_its_own_and_reaches_zookeeper_once_it_is_connected() {
    Namespace::run(async |network| {
        let _cluster = network.cluster().await;
        let first = network.host(5).await;
        let second = network.disconnected_host(6).await;
        let _programs = tokio::join!(first.postgres(5432), first.mosquitto(1883));
        for client in ["psql -h 127.0.0.1 -U postgres -c 'select 1'", "mosquitto_pub -t a -m b"] {
            first.run(client).await;
            second.try_run(client).await.unwrap_err();
        }

        let server = second.spawn("work-server --bind 0.0.0.0 --port 18080");
        server.logs("route to ZooKeeper").await;
        second.connect().await;
        server.logs("advertising 10.0.0.6:18080").await;
        assert_eq!(first.run("echo hello | client-runner").await, "hello\n");
    })
    .await;
}
