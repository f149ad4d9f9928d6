//! TLS between clients and servers.

use std::fs;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use zklb_client::{Address, Bytes, Client, ClientTls};
use zklb_localzk::free_port;
use zklb_server::{Request, Server, Session};
use zklb_testkit::http::metric;
use zklb_testkit::{
    Cluster, Greeter, Pki, Process, Program, Runner, Signal, TestServer, WorkServer, binary,
    eventually, greeted, hello, in_time, shake_hands,
};
use zklb_wire::{Ask, Frame, Reason};

use crate::streams::echoes;

/// What a client with `flags` says when it gives up on the server at `address`.
async fn complaint(address: &Address, flags: &str) -> String {
    let mut console = binary("client-runner");
    console.args(["--connect-timeout", "1s", "--servers", &address.to_string()]);
    let mut console = Process::spawn(console.args(flags.split_whitespace()));
    console.write("hello\n");
    assert!(!console.exit().await.success(), "{flags}");
    console.stderr().lines().last().unwrap().into()
}

#[tokio::test]
async fn sessions_land_move_and_fail_over_under_mutual_tls() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let mut servers = cluster.servers_with(1, &pki.mutual("server")).await;
    let runner = cluster.runner(20, &format!("--rate 20 {}", pki.mutual("client")));
    runner.landed().await;

    servers.push(cluster.server(&pki.mutual("server")).await);
    eventually("a level pair", async || {
        cluster.published().await.iter().all(|(_, count)| (9..=11).contains(count))
    })
    .await;
    let (record, _) = &cluster.records().await[0];
    assert!(record["zklb"]["tls"] == true && record["sslPort"] == record["port"], "{record}");

    servers[0].signal(Signal::KILL);
    eventually("all on the other", async || {
        cluster.published().await.contains(&(servers[1].port, 20))
    })
    .await;
    assert_ne!(runner.finish_unharmed().await["failovers"], 0);
}

#[tokio::test]
async fn a_handler_knows_the_clients_certificate_and_large_frames_pass_whole() {
    let pki = Pki::default();
    let (client_tls, server_tls) = pki.sides();
    let new_handler = |session: Session| {
        let certificate = Bytes::copy_from_slice(session.client_certificate().unwrap());
        move |request: Request| {
            let reply = if request.payload().is_empty() {
                certificate.clone()
            } else {
                request.into_payload()
            };
            async { Ok(reply) }
        }
    };
    let server = TestServer::with(Server::builder().tls(server_tls), new_handler).await;
    let session =
        Client::builder(vec![server.address]).tls(client_tls).build().connect().await.unwrap();

    pki.openssl("x509 -in client.crt -outform der -out client.der");
    assert_eq!(session.call("").await.unwrap(), fs::read(pki.path("client.der")).unwrap());
    let payloads = [1, 16 << 10, 8 << 20, 9, 4 << 20]
        .map(|size| Bytes::from_iter((0..size).map(|_| fastrand::u8(..))));
    let replies =
        in_time("replies", join_all(payloads.iter().map(|payload| session.call(payload.clone()))))
            .await;
    assert!(replies.into_iter().map(Result::unwrap).eq(payloads));
}

#[tokio::test]
async fn both_sides_name_what_is_wrong_with_a_certificate() {
    let pki = Pki::default();
    let other = Pki::default();
    let admin = free_port().unwrap();
    pki.issue("dismissed");
    pki.revoke("dismissed");
    let server =
        WorkServer::unregistered(&format!("{} --admin {admin}", pki.mutual("server"))).await;
    let trust = pki.trust("tls");
    let identity = pki.identity("tls", "client");
    let cases = [
        (String::new(), "this server takes only TLS", "it does not speak TLS"),
        (
            trust.clone(),
            "it requires a client certificate, and we have none",
            "it has no client certificate",
        ),
        (
            format!("{trust} {}", other.identity("tls", "client")),
            "it does not trust the CA of our certificate",
            "its certificate is not from a CA that we trust",
        ),
        (
            pki.mutual("dismissed"),
            "our certificate has been revoked",
            "its certificate has been revoked",
        ),
        (
            format!("{} {identity}", other.trust("tls")),
            "its certificate is not from a CA that we trust",
            "it does not trust the CA of our certificate",
        ),
        (
            format!("{trust} {identity} --tls-server-name db.test"),
            "its certificate is not for db.test, only for 127.0.0.1, server.test",
            "it rejects our certificate",
        ),
    ];
    let address = server.address();
    let said = join_all(cases.iter().map(|(flags, ..)| complaint(&address, flags))).await;
    for ((_, by_client, by_server), said) in cases.iter().zip(said) {
        assert!(said.contains(by_client), "{by_client}: {said}");
        server.logs(by_server).await;
    }
    assert!(metric(admin, "zklb_server_refusals_total", &[r#"reason="tls""#]).await >= 6.0);
    assert_eq!(metric(admin, "zklb_server_sessions_opened_total", &[]).await, 0.0);
}

/// zklb refuses to start with such a certificate, so it takes `openssl` to show one.
#[tokio::test]
async fn a_peers_expired_certificate_is_named_with_its_date() {
    let pki = Pki::default();
    pki.issue_expired("old");
    let old = format!("-cert {0}.crt -key {0}.key", pki.path("old").display());
    let theirs = Program::start(
        free_port().unwrap(),
        &format!("openssl s_server -accept 127.0.0.1:PORT {old}"),
        "",
    )
    .await;
    let said = complaint(&theirs.address().parse().unwrap(), &pki.trust("tls")).await;
    assert!(said.contains("its certificate expired at 2021-01-01T00:00:00Z"), "{said}");

    let ours = WorkServer::unregistered(&pki.mutual("server")).await;
    let dial = format!("s_client -connect {} {old}", ours.address());
    let _theirs = Process::spawn(Command::new("openssl").args(dial.split(' ')));
    ours.logs("its certificate expired at 2021-01-01T00:00:00Z").await;
}

#[tokio::test]
async fn a_peer_without_a_certificate_gets_no_seat_no_count_and_no_handler() {
    let pki = Pki::default();
    let handlers = Arc::new(AtomicU32::new(0));
    let (client_tls, server_tls) = pki.sides();
    let made = handlers.clone();
    let new_handler = move |_| {
        made.fetch_add(1, Ordering::Relaxed);
        |request: Request| async { Ok(request.into_payload()) }
    };
    let settings = Server::builder().tls(server_tls).max_connections(std::num::NonZeroU32::new(2));
    let address = TestServer::with(settings, new_handler).await.address;
    let client = |tls| {
        Client::builder(vec![address.clone()])
            .tls(tls)
            .connect_timeout(Duration::from_secs(1))
            .build()
    };
    let _first = client(client_tls.clone()).connect().await.unwrap();

    let (_link, answer) =
        shake_hands(address.port(), hello(Ask::ANY_SEAT, Duration::from_secs(1))).await;
    assert!(
        matches!(answer, Frame::Refusal { reason: Reason::Tls, count, .. } if count.connections == 0)
    );
    client(ClientTls::builder(pki.path("ca.crt")).load().unwrap()).connect().await.unwrap_err();

    let _second = client(client_tls).connect().await.unwrap();
    assert_eq!(handlers.load(Ordering::Relaxed), 2);
}

#[tokio::test]
async fn a_client_that_is_set_for_tls_never_speaks_plain_whatever_the_records_say() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let plain = cluster.server("").await;
    let program = Greeter::start().await;
    cluster
        .put_record("program", serde_json::json!({"address": "127.0.0.1", "port": program.port}))
        .await;
    let runner = cluster.runner(1, &pki.trust("tls"));
    let listener = cluster.listener(&format!("--connect-timeout 1s {}", pki.trust("tls"))).await;
    runner.logs("take TLS; 1 are without it").await;
    greeted(listener.port).await.unwrap_err();
    listener.logs("take TLS; 1 are without it").await;

    let lie = serde_json::json!({"address": "127.0.0.1", "port": plain.port, "zklb": {"protocol": "zklb/1", "tls": true}});
    cluster.put_record("lie", lie).await;
    runner.logs("it does not speak TLS").await;
    assert_eq!(plain.count().await, 0);
}

#[tokio::test]
async fn plain_and_tls_servers_share_a_service_while_it_changes_over() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let secure = cluster.server(&pki.identity("tls", "server")).await;
    let old = cluster.runner(6, "--rate 10");
    old.logs("take a client without TLS; 1 require it").await;
    let plain = cluster.server("").await;
    let new = cluster.runner(2, &format!("--rate 10 {}", pki.trust("tls")));
    eventually("each on its own kind", async || {
        let published = cluster.published().await;
        published.contains(&(plain.port, 6)) && published.contains(&(secure.port, 2))
    })
    .await;
    for runner in [old, new] {
        assert_eq!(runner.finish().await["failed"], 0);
    }
}

#[tokio::test]
async fn sighup_changes_both_sides_to_another_ca_and_drops_no_session() {
    let pki = Pki::default();
    let next = Pki::default();
    let server =
        WorkServer::unregistered(&format!("{} --max-connections 5", pki.mutual("server"))).await;
    let runner = Runner::fixed(
        &server.address().to_string(),
        6,
        &format!("--rate 50 --no-retry {}", pki.mutual("client")),
    );
    runner.logs("all servers full").await;

    let renew = |file: &str| fs::copy(next.path(file), pki.path(file)).unwrap();
    renew("server.crt");
    server.signal(Signal::HUP);
    server.logs("keeping the TLS files as they were: the private key").await;
    let said = complaint(&server.address(), &pki.mutual("client")).await;
    assert!(said.contains("all servers full"), "{said}");

    for file in ["server.key", "ca.crt", "client.crt", "client.key"] {
        renew(file);
    }
    server.signal(Signal::HUP);
    runner.logs("its certificate is not from a CA that we trust").await;
    let before = runner.stderr().matches("all servers full").count();
    runner.signal(Signal::HUP);
    eventually("a handshake", async || {
        runner.stderr().matches("all servers full").count() > before
    })
    .await;
    assert_eq!(runner.finish_unharmed().await["failovers"], 0);
}

#[tokio::test]
async fn a_forwarder_passes_on_the_streams_of_known_listeners_and_no_others() {
    let cluster = Cluster::shared().await;
    let pki = Pki::default();
    let program = Greeter::start().await;
    let flags = format!("--check-interval 1h {}", pki.mutual("server"));
    let _forwarder = cluster.forward(program.port, &flags).await;
    let listener = cluster.listener(&pki.mutual("client")).await;
    let (_, mut stream) = greeted(listener.port).await.unwrap();
    echoes(&mut stream).await;

    let stranger = cluster.listener(&format!("--connect-timeout 1s {}", pki.trust("tls"))).await;
    greeted(stranger.port).await.unwrap_err();
    stranger.logs("it requires a client certificate").await;
    program.holds(1).await;

    let sent = Vec::from_iter((0..1 << 24).map(|n: u32| (n % 251) as u8));
    let (mut input, mut output) = stream.split();
    let mut received = Vec::new();
    let send = async { output.write_all(&sent).await.and(output.shutdown().await) };
    in_time("the echo", async { tokio::try_join!(send, input.read_to_end(&mut received)) })
        .await
        .unwrap();
    assert!(received == sent);
}

#[tokio::test]
async fn a_forwarder_warns_if_strangers_can_reach_it() {
    let pki = Pki::default();
    let program = Greeter::start().await;
    // A wildcard is not loopback, and needs no other interface to be there.
    for (flags, warns) in [
        ("--bind 127.0.0.1".into(), false),
        ("--bind 0.0.0.0".into(), true),
        (format!("--bind 0.0.0.0 {}", pki.identity("tls", "server")), true),
        (format!("--bind 0.0.0.0 {}", pki.mutual("server")), false),
        ("--bind 0.0.0.0 --allow 127.0.0.1".into(), false),
    ] {
        let forwarder =
            WorkServer::unregistered(&format!("--forward {} {flags}", program.port)).await;
        assert_eq!(forwarder.stderr().contains("anyone who can reach"), warns, "{flags}");
    }
}
