//! Credentials, and servers that turn a client away or disconnect it.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use zklb_client::{BreakerState, Bytes, CallError, Client, ConnectError, Event};
use zklb_server::{Builder, Concurrent, Denied, Failure, Request, Server, Session};
use zklb_testkit::{Cluster, Process, TestServer, eventually_eq, in_time, spread};

/// Admits the tokens that begin with "good" after `delay`, and answers every request with the token.
async fn login_server(settings: Builder, delay: Duration, checks: &Arc<AtomicU32>) -> TestServer {
    let checks = checks.clone();
    let log_in = move |session: Session| {
        checks.fetch_add(1, Ordering::Relaxed);
        async move {
            sleep(delay).await;
            let token = session.credentials().cloned().ok_or(Denied::because("log in first"))?;
            if !token.starts_with(b"good") {
                return Err(anyhow::Error::from(Denied::because("a bad token")).into());
            }
            Ok(move |_: Request| std::future::ready(Ok(token.clone())))
        }
    };
    TestServer::checking(settings, log_in).await
}

#[tokio::test]
async fn a_denied_client_is_told_at_once_holds_no_seat_and_trips_no_breaker() {
    let cluster = Cluster::shared().await;
    let checks = Arc::default();
    let settings = Server::builder().register(cluster.service()).max_connections(1.try_into().ok());
    let servers =
        join_all([(); 2].map(|()| login_server(settings.clone(), Duration::ZERO, &checks))).await;
    let client = Client::new(cluster.service());
    for _ in 0..25 {
        for (client, cause) in
            [(client.clone(), "log in first"), (client.with_credentials(|| "bad"), "a bad token")]
        {
            assert_eq!(client.connect().await.unwrap_err(), ConnectError::Denied(cause.into()));
        }
    }
    assert_eq!(checks.load(Ordering::Relaxed), 50);
    assert!(client.breakers().iter().all(|(_, state)| *state == BreakerState::Closed));
    for server in &servers {
        eventually_eq("the count", 0, async || server.count().await).await;
    }
    let session = client.with_credentials(|| "good").connect().await.unwrap();
    assert_eq!(session.call("").await.unwrap(), "good");

    let huge = client.with_credentials(|| vec![0; 16 * 1024 + 1]).connect().await.unwrap_err();
    assert!(huge.to_string().contains("over the limit of 16384 bytes"), "{huge}");
    let mut console = Process::spawn(&mut cluster.command("client-runner", ""));
    assert!(!console.exit().await.success() && console.stderr().contains("log in first"));
}

#[tokio::test]
async fn slow_logins_run_once_each_and_land_evenly() {
    let cluster = Cluster::shared().await;
    let checks = Arc::default();
    let settings = Server::builder().register(cluster.service()).rebalance(false);
    let servers = join_all(
        [(); 3].map(|()| login_server(settings.clone(), Duration::from_millis(700), &checks)),
    )
    .await;
    cluster.has_children(&cluster.folder(), 3).await;
    let client = Client::new(cluster.service()).with_credentials(|| "good");
    let sessions = join_all((0..90).map(|_| client.connect())).await;
    assert!(sessions.iter().all(Result::is_ok));
    assert_eq!(checks.load(Ordering::Relaxed), 90);
    let counts = join_all(servers.iter().map(TestServer::count)).await;
    assert!(spread(&counts) <= 2, "{counts:?}");
}

#[tokio::test]
async fn the_current_credentials_are_presented_at_each_move_and_failover_and_a_denial_ends_the_session()
 {
    for is_graceful in [true, false] {
        let cluster = Cluster::shared().await;
        let checks = Arc::default();
        let start =
            || login_server(Server::builder().register(cluster.service()), Duration::ZERO, &checks);
        let (renew, token) = watch::channel("good 1");
        let client = Client::new(cluster.service()).with_credentials(move || *token.borrow());
        let mut server = start().await;
        let session = client.connect().await.unwrap();
        let mut replace_server = async |token| {
            renew.send_replace(token);
            let old = std::mem::replace(&mut server, start().await);
            let is_known =
                async || client.sessions_by_server().iter().any(|(it, _)| *it == server.address);
            eventually_eq("whether the new server is known", true, is_known).await;
            if is_graceful {
                old.stop.cancel()
            } else {
                old.task.abort()
            }
            _ = old.task.await;
        };
        replace_server("good 2").await;
        assert_eq!(session.call(zklb_client::Request::idempotent("")).await.unwrap(), "good 2");

        replace_server("expired").await;
        let denied = CallError::Denied("a bad token".into());
        assert_eq!(in_time("the end", session.closed()).await, denied);
        assert_eq!((session.call("").await, session.server()), (Err(denied), None));
        assert_eq!(checks.load(Ordering::Relaxed), 3);
    }
}

#[tokio::test]
async fn a_login_that_fails_panics_or_hangs_sends_the_client_on_and_tells_it_no_secret() {
    let broken = async |how: &'static str| {
        let log_in = move |_| async move {
            match how {
                "fails" => Err::<fn(Request) -> std::future::Ready<Result<Bytes, Failure>>, _>(
                    "a secret".into(),
                ),
                "panics" => panic!("as told"),
                _ => pending().await,
            }
        };
        TestServer::checking(Server::builder().hello_timeout(Duration::from_millis(500)), log_in)
            .await
    };
    let good = login_server(Server::builder(), Duration::ZERO, &Arc::default()).await;
    for how in ["fails", "panics", "hangs"] {
        let broken = broken(how).await;
        let alone =
            Client::builder(vec![broken.address.clone()]).connect_timeout(Duration::from_secs(2));
        let error = alone.build().connect().await.unwrap_err();
        assert!(
            matches!(error, ConnectError::Unavailable { .. })
                && !error.to_string().contains("secret"),
            "{error}"
        );

        let client = Client::new(vec![broken.address.clone(), good.address.clone()])
            .with_credentials(|| "good");
        for session in join_all([(); 4].map(|()| client.connect())).await {
            assert_eq!(session.unwrap().server(), Some(good.address.clone()));
        }
    }
}

#[tokio::test]
async fn a_session_that_its_server_closes_gets_what_was_sent_and_stays_closed() {
    let (handles, mut opened) = mpsc::unbounded_channel();
    let new_handler = move |session: Session| {
        handles.send(session.clone()).unwrap();
        move |request: Request| {
            session.try_push("so long").unwrap();
            session.close("logged out");
            async { Ok(request.into_payload()) }
        }
    };
    let ordered = TestServer::start(new_handler.clone()).await;
    let concurrent =
        TestServer::start(move |session| Concurrent::new(new_handler(session), 8)).await;
    for server in [ordered, concurrent] {
        let (session, mut events) =
            Client::new(vec![server.address.clone()]).connect_with_events().await.unwrap();
        let handle = opened.recv().await.unwrap();
        let first = session.send("log out").await;
        let second = session.send("too late").await;
        in_time("the server's end", handle.closed()).await;

        let closed = CallError::ClosedByServer("logged out".into());
        assert_eq!((first.await, second.await), (Ok("log out".into()), Err(closed.clone())));
        assert_eq!((session.closed().await, session.call("").await), (closed.clone(), Err(closed)));
        assert_eq!(
            (events.recv().await, events.recv().await),
            (Some(Event::Push("so long".into())), None)
        );
        assert_eq!((server.count().await, opened.len()), (0, 0));
    }
}

#[tokio::test]
async fn a_hung_handler_keeps_no_closed_session_open_and_each_side_sees_the_other_close() {
    let (handles, mut opened) = mpsc::unbounded_channel();
    let new_handler = move |session: Session| {
        let handles = handles.clone();
        move |request: Request| {
            handles.send(session.clone()).unwrap();
            async move { if request.payload().is_empty() { Ok(Bytes::new()) } else { pending().await } }
        }
    };
    let settings = Server::builder().drain_timeout(Duration::from_millis(300));
    let ordered = TestServer::with(settings.clone(), new_handler.clone()).await;
    let concurrent =
        TestServer::with(settings, move |session| Concurrent::new(new_handler(session), 8)).await;
    for server in [ordered, concurrent] {
        let client = Client::new(vec![server.address.clone()]);
        let session = client.connect().await.unwrap();
        let hung = session.send("hang").await;
        opened.recv().await.unwrap().close("go");
        assert_eq!(in_time("the hung call", hung).await, Err(CallError::Interrupted));
        assert_eq!(session.closed().await, CallError::ClosedByServer("go".into()));

        let session = client.connect().await.unwrap();
        session.call("").await.unwrap();
        session.clone().close().await;
        assert_eq!(session.closed().await, CallError::Closed);
        in_time("the server's end", opened.recv().await.unwrap().closed()).await;
    }
}

#[tokio::test]
async fn logins_that_outlast_the_client_open_no_breaker() {
    let server = login_server(Server::builder(), Duration::from_secs(60), &Arc::default()).await;
    let settings =
        Client::builder(vec![server.address.clone()]).heartbeat(Duration::from_millis(500));
    let client =
        settings.connect_timeout(Duration::from_secs(2)).build().with_credentials(|| "good");
    assert!(join_all([(); 8].map(|()| client.connect())).await.iter().all(Result::is_err));
    assert_eq!(client.breakers()[0].1, BreakerState::Closed);
}

#[cfg(target_os = "linux")]
mod namespaces {
    use zklb_testkit::Namespace;

    use super::*;

    #[tokio::test]
    async fn credentials_go_to_another_machine_without_tls_only_by_consent() {
        Namespace::run(async |_| {
            // A connection to this address comes from another one, as it would between two machines.
            Process::run("ip route add local 10.9.0.5 dev lo src 127.0.0.1").await;
            let settings = Server::builder().ip([10, 9, 0, 5].into());
            let checks = Arc::default();
            let server = login_server(settings, Duration::ZERO, &checks).await;
            let client = Client::new(vec![server.address.clone()]);

            let error = client.with_credentials(|| "good").connect().await.unwrap_err().to_string();
            assert!(error.contains("with_cleartext_credentials"), "{error}");
            assert_eq!(checks.load(Ordering::Relaxed), 0);
            client.with_cleartext_credentials(|| "good").connect().await.unwrap();
        })
        .await;
    }
}
