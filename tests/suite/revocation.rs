//! A certificate that is revoked loses the connections that it has, and no other does.

use std::time::Duration;

use tokio::io::AsyncReadExt;
use zklb_client::{Client, Connector};
use zklb_server::{Acceptor, Request, Server};
use zklb_testkit::{
    Cluster, Greeter, Pki, Signal, TestServer, Upgradable, eventually, greeted, in_time,
};

use crate::streams::{echoes, is_reset};

#[tokio::test]
async fn sighup_ends_the_streams_of_a_revoked_client_in_a_forwarder_and_of_a_revoked_server_in_a_listener()
 {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    pki.issue("dismissed");
    let program = Greeter::start().await;
    let flags = format!("{} --access-log -", pki.mutual("server"));
    let forwarder = cluster.forward(program.port, &flags).await;
    let trusted = cluster.listener(&pki.mutual("client")).await;
    let dismissed = cluster.listener(&pki.mutual("dismissed")).await;
    let (_, mut kept) = greeted(trusted.port).await.unwrap();
    let (_, mut ended) = greeted(dismissed.port).await.unwrap();
    let client = ended.local_addr().unwrap();

    let without_list = pki.read("ca.crt");
    pki.revoke("dismissed");
    forwarder.signal(Signal::HUP);
    is_reset(&mut ended).await;
    assert_eq!(forwarder.access_line(client).await["end"], "certificate_revoked");
    echoes(&mut kept).await;

    std::fs::write(pki.path("ca.crt"), without_list).unwrap();
    pki.revoke("server");
    trusted.signal(Signal::HUP);
    is_reset(&mut kept).await;
    program.holds(0).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_stream_that_has_stayed_with_a_predecessor_ends_too() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let program = Greeter::start().await;
    let flags = format!("--forward {} --port 0 {}", program.port, pki.mutual("server"));
    let mut forwarder = Upgradable::start(&cluster, "work-server", &flags).await;
    let listener = cluster.listener(&pki.mutual("client")).await;
    let (_, mut stream) = greeted(listener.port).await.unwrap();
    let mut predecessor = forwarder.replace().await;
    echoes(&mut stream).await;

    pki.revoke("client");
    forwarder.signal(Signal::HUP);
    is_reset(&mut stream).await;
    assert!(predecessor.exit().await.success());
}

#[tokio::test]
async fn a_reload_ends_a_revoked_clients_framed_session_and_its_stream_to_an_acceptor() {
    let pki = Pki::default();
    let (client_tls, server_tls) = pki.sides();
    let settings = Server::builder().tls(server_tls.clone());
    let echo = |_| |request: Request| async { Ok(request.into_payload()) };
    let server = TestServer::with(settings.clone(), echo).await;
    let client = Client::builder(vec![server.address.clone()]).tls(client_tls.clone());
    let session = client.connect_timeout(Duration::from_secs(1)).build().connect().await.unwrap();
    session.call("before").await.unwrap();
    let mut acceptor = Acceptor::bind(settings, 0).await.unwrap();
    let connector = Connector::builder(vec![acceptor.local_addr().into()]).tls(client_tls);
    let connector = connector.build_connector();
    let (_dialled, accepted) = tokio::join!(connector.connect(), acceptor.accept());
    let mut accepted = accepted.unwrap();

    pki.revoke("client");
    let reload = async { server_tls.reload().unwrap() };
    let (read, ()) = tokio::join!(biased; in_time("the end", accepted.read_u8()), reload);
    assert_eq!(read.unwrap_err().to_string(), "its certificate has been revoked");
    eventually("calls to fail", async || session.call("after").await.is_err()).await;
}
