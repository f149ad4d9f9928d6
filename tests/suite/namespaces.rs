//! What needs a machine of its own: names, address families, kernel settings and hosts that vanish.

use std::io::ErrorKind;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use zklb_client::Connector;
use zklb_testkit::{Cluster, Greeter, ListenerProcess, Namespace, Process, binary, in_time};

use crate::streams::{echoes, is_reset};

#[tokio::test]
async fn every_address_of_zookeepers_name_is_a_node_and_the_name_is_looked_up_again() {
    Namespace::run(async |machine| {
        let cluster = Cluster::start(1).await;
        let port = cluster.ensemble.nodes()[0].port();
        let _frozen = TcpListener::bind(("127.0.0.2", port)).await.unwrap();
        let hangs_up = TcpListener::bind(("127.0.0.3", port)).await.unwrap();
        tokio::spawn(async move { while hangs_up.accept().await.is_ok() {} });

        machine.set_hosts("127.0.0.2 zk.test\n127.0.0.3 zk.test");
        let server =
            cluster.server_on(18080, &format!("--zk zk.test:{port} --session-timeout 2s")).await;
        server.logs("waiting for ZooKeeper").await;
        let relay = TcpListener::bind(("127.0.0.4", port)).await.unwrap();
        machine.set_hosts("127.0.0.2 zk.test\n127.0.0.3 zk.test\n127.0.0.4 zk.test");
        tokio::spawn(async move {
            while let Ok((mut near, _)) = relay.accept().await {
                let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                tokio::spawn(
                    async move { tokio::io::copy_bidirectional(&mut near, &mut far).await },
                );
            }
        });
        server.logs("registered as").await;
    })
    .await;
}

#[tokio::test]
async fn a_program_is_reached_past_a_silent_address_and_when_the_name_server_is_silent_too() {
    Namespace::run(async |machine| {
        let cluster = Cluster::start(1).await;
        let _program = Greeter::on("127.0.0.3", 7001).await;
        machine.unplug("127.0.0.2").await;
        machine.set_hosts("127.0.0.2 store.test\n127.0.0.3 store.test");
        let forwarder = cluster.server("--forward store.test:7001 --check-interval 100ms").await;
        let listeners =
            [cluster.listener("").await, ListenerProcess::fixed("store.test:7001", "").await];
        let mut streams = [listeners[0].open(1).await, listeners[1].open(1).await];

        machine.set_hosts("");
        forwarder.logs("no name server answers for store.test; using its last addresses").await;
        for (listener, streams) in listeners.iter().zip(&mut streams) {
            listener.open(2).await;
            echoes(&mut streams[0].1).await;
        }
        assert!(!forwarder.stderr().contains("is down"));
    })
    .await;
}

#[tokio::test]
async fn every_address_means_both_families() {
    Namespace::run(async |machine| {
        machine.set_hosts("::1 six.test");
        let _program = Greeter::on("127.0.0.1", 7001).await;
        let start = async |name, flags: &str| {
            let process = Process::spawn(binary(name).args(flags.split(' ')));
            process.logs("listening on").await;
            process
        };
        let _listener =
            start("client-runner", "--listen :7000 --admin :9090 --servers 127.0.0.1:7001").await;
        let _server = start("work-server", "--port 18080 --advertise six.test").await;
        for ip in ["127.0.0.1", "::1"] {
            for port in [9090, 18080] {
                TcpStream::connect((ip, port)).await.unwrap();
            }
            assert_eq!(
                TcpStream::connect((ip, 7000)).await.unwrap().read_u16().await.unwrap(),
                7001
            );
        }
    })
    .await;
}

#[tokio::test]
async fn an_address_that_can_be_bound_is_not_therefore_our_own() {
    Namespace::run(async |machine| {
        machine.unplug("127.0.0.2").await;
        for setting in ["ipv4/ip_nonlocal_bind", "ipv6/ip_nonlocal_bind"] {
            std::fs::write(format!("/proc/sys/net/{setting}"), "1").unwrap();
        }
        for address in
            ["192.0.2.1/24", "192.0.2.2/24", "2001:db8::1/64 nodad", "2001:db8::2/64 nodad"]
        {
            Process::run(&format!("ip address add {address} dev void")).await;
        }
        for (server, is_own) in [
            ("192.0.2.2", true),
            ("192.0.2.9", false),
            ("[2001:db8::2]", true),
            ("[2001:db8::9]", false),
        ] {
            let flags = ["--listen", ":7000", "--servers", &format!("{server}:7000")];
            let listener = Process::spawn(binary("client-runner").args(flags));
            listener
                .logs(if is_own { "is this process's own address" } else { "listening on" })
                .await;
        }
    })
    .await;
}

#[tokio::test]
async fn streams_to_a_machine_that_is_gone_end_whether_they_are_idle_or_sending() {
    Namespace::run(async |machine| {
        let cluster = Cluster::start(1).await;
        let _program = Greeter::on("127.0.0.2", 7001).await;
        cluster.put_record("program", json!({"address": "127.0.0.2", "port": 7001})).await;
        let listener = cluster.listener("--heartbeat 100ms --keepalive off --access-log -").await;
        let mut relayed = listener.open(2).await;
        let connector = Connector::new(cluster.service());
        let mut direct = connector.connect().await.unwrap();
        direct.read_u16().await.unwrap();
        let forwarder =
            cluster.server("--service other --forward 127.0.0.2:7001 --access-log -").await;
        let forwarded = cluster.listener("--service other").await;
        let mut behind = forwarded.open(1).await;
        let _near = Greeter::on("127.0.0.1", 7002).await;
        let watchful =
            ListenerProcess::fixed("127.0.0.1:7002", "--keepalive 1s --access-log -").await;
        let remote = TcpSocket::new_v4().unwrap();
        remote.bind("127.0.0.2:0".parse().unwrap()).unwrap();
        let mut remote = remote.connect(([127, 0, 0, 1], watchful.port).into()).await.unwrap();
        remote.read_u16().await.unwrap();

        machine.unplug("127.0.0.2").await;
        cluster.clear().await;
        relayed[0].1.write_u8(0).await.unwrap();
        let error = in_time("the error", direct.read_u8()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
        for (_, stream) in relayed.iter_mut().chain(&mut behind) {
            is_reset(stream).await;
        }
        listener.logs("answers no dial; probing its 2 streams").await;
        forwarder.logs("no connection within 1s").await;
        let client = |stream: &TcpStream| stream.local_addr().unwrap();
        assert_eq!(listener.ending(client(&relayed[0].1)).await, "server_dead 1 2");
        assert_eq!(forwarder.ending(client(&behind[0].1)).await, "server_timeout 0 2");
        assert_eq!(watchful.ending(client(&remote)).await, "client_timeout 0 2");
    })
    .await;
}
