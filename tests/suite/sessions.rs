//! The two libraries against each other, with handlers that `work-server` does not have.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::sleep;
use zklb_client::{CallError, Client, Event};
use zklb_server::{Bytes, Failure, Handler, Request, Server, Session};
use zklb_testkit::{TestServer, eventually, eventually_eq, in_time, true_count};

const HEARTBEAT: Duration = Duration::from_millis(300);

fn client_of(server: &TestServer) -> Client {
    Client::builder(vec![server.address.clone()]).heartbeat(HEARTBEAT).build()
}

/// Obeys a few commands, and otherwise echoes.
struct Commands(Session);

impl Handler for Commands {
    async fn handle(&mut self, request: Request) -> Result<Bytes, Failure> {
        match &request.payload()[..] {
            b"fail" => return Err("as asked".into()),
            b"panic" => panic!("as asked"),
            b"hang" => pending().await,
            b"sleep" => sleep(HEARTBEAT * 6).await,
            b"huge" => return Ok(vec![0; (8 << 20) + 1].into()),
            b"push" => self.0.push("pushed").await?,
            b"who" => return Ok(format!("{} {}", self.0.id(), request.id()).into()),
            _ => {}
        }
        Ok(request.into_payload())
    }
}

#[tokio::test]
async fn pipelined_requests_of_every_size_run_in_order() {
    let counting = |_| {
        let mut seen = 0u32;
        move |request: Request| {
            seen += 1;
            async move { Ok([&seen.to_be_bytes()[..], request.payload()].concat().into()) }
        }
    };
    let session = client_of(&TestServer::start(counting).await).connect().await.unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut calls = Vec::new();
    for n in 1..=5000u32 {
        let size = if n % 100 == 0 { rng.usize(..300_000) } else { rng.usize(..2000) };
        let payload = Bytes::from(vec![n as u8; size]);
        calls.push((n, payload.clone(), session.send(payload).await));
    }
    for (n, payload, reply) in calls {
        assert!(reply.await.unwrap() == [&n.to_be_bytes()[..], &payload].concat(), "request {n}");
    }
}

#[tokio::test]
async fn failures_and_limits_end_one_request_and_not_the_session() {
    let (session, mut events) =
        client_of(&TestServer::start(Commands).await).connect_with_events().await.unwrap();
    let limit = 8 << 20;
    assert_eq!(session.call(vec![1; limit]).await.unwrap().len(), limit);
    let refused = session.call(vec![1; limit + 1]).await;
    assert!(
        matches!(refused, Err(CallError::TooLarge { size, limit: told, .. }) if (size, told) == (limit + 1, limit))
    );
    assert_eq!(session.call("fail").await, Err(CallError::Failed("as asked".into())));
    assert!(session.call("huge").await.unwrap_err().to_string().contains("over the limit"));
    assert_eq!(session.call("").await.unwrap(), "");

    let last = session.send("push").await;
    session.close().await;
    assert_eq!(last.await.unwrap(), "push");
    assert_eq!(
        [events.recv().await, events.recv().await],
        [Some(Event::Push("pushed".into())), None]
    );
}

#[tokio::test]
async fn a_slow_handler_misses_no_heartbeat_even_behind_a_full_pipeline() {
    let session = client_of(&TestServer::start(Commands).await).connect().await.unwrap();
    let mut replies = vec![session.send("sleep").await];
    for _ in 0..1000 {
        replies.push(session.send(vec![0; 10_000]).await);
    }
    assert!(join_all(replies).await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_panic_costs_one_request_and_the_session_goes_on_under_its_id() {
    let server = TestServer::start(Commands).await;
    let (bystander, mut events) = client_of(&server).connect_with_events().await.unwrap();
    let session = client_of(&server).connect().await.unwrap();

    let poison = session.send(zklb_client::Request::idempotent("panic")).await;
    let behind = session.send("who").await;
    assert_eq!(poison.await, Err(CallError::Panicked));
    assert_eq!(behind.await.unwrap(), format!("{} 2", session.id()));
    assert_eq!(true_count(server.address.port()).await, 2);

    bystander.close().await;
    assert_eq!(events.recv().await, None);
}

#[tokio::test]
async fn a_panic_while_making_the_handler_is_a_refusal() {
    let server = TestServer::start(|_| -> Commands { panic!("as asked") }).await;
    let client = Client::builder(vec![server.address.clone()]).connect_timeout(HEARTBEAT).build();
    let is_named =
        async || client.connect().await.unwrap_err().to_string().contains("could not open");
    eventually("the refusal", is_named).await;
    eventually_eq("the count", 0, async || true_count(server.address.port()).await).await;
}

#[tokio::test]
async fn a_handler_that_hangs_is_cut_off_at_the_drain_timeout() {
    let server = TestServer::with(Server::builder().drain_timeout(HEARTBEAT), Commands).await;
    let session = client_of(&server).connect().await.unwrap();
    let before = session.send("x").await;
    let hung = session.send("hang").await;
    before.await.unwrap();
    server.stop.cancel();
    in_time("the server to stop", server.task).await.unwrap();
    assert_eq!(hung.await, Err(CallError::Interrupted));
}

#[tokio::test]
async fn work_whose_client_has_gone_is_uncounted_at_once_and_still_finishes() {
    let (progress, mut steps) = mpsc::unbounded_channel();
    let gate = Arc::new(Semaphore::new(0));
    let held = gate.clone();
    let server = TestServer::start(move |_| {
        let progress = progress.clone();
        let gate = held.clone();
        move |_: Request| {
            let progress = progress.clone();
            let gate = gate.clone();
            async move {
                progress.send("begun")?;
                let _pass = gate.acquire().await?;
                Ok(progress.send("finished").map(|()| Bytes::new())?)
            }
        }
    })
    .await;
    let session = client_of(&server).connect().await.unwrap();
    let reply = session.send("work").await;
    assert_eq!(steps.recv().await, Some("begun"));

    drop((session, reply));
    eventually_eq("the count", 0, async || true_count(server.address.port()).await).await;
    gate.add_permits(1);
    assert_eq!(in_time("the handler", steps.recv()).await, Some("finished"));
}

#[tokio::test]
async fn a_server_that_thaws_after_its_session_has_landed_elsewhere_builds_no_handler_for_it() {
    let frozen = Server::builder().bind(0).await.unwrap();
    let other = zklb_testkit::TestServer::start(|_| {
        |request: Request| async { Ok(request.into_payload()) }
    })
    .await;
    let first_choice = zklb_client::Address::from(frozen.local_addr());
    let name = first_choice.to_string();
    let policy =
        zklb_client::Policy::custom(move |_, server| Some(f64::from(server.address() != name)));
    let client =
        Client::builder(vec![first_choice.clone(), other.address.clone()]).policy(policy).build();
    let session = client.connect().await.unwrap();
    assert_eq!(session.server(), Some(other.address));

    let (built, mut handlers) = tokio::sync::mpsc::unbounded_channel();
    let new_handler = move |session: zklb_server::Session| {
        built.send(session.id()).unwrap();
        |request: Request| async { Ok(request.into_payload()) }
    };
    tokio::spawn(frozen.serve(new_handler, std::future::pending()));
    let later = Client::new(vec![first_choice]).connect().await.unwrap();
    assert_eq!(handlers.recv().await, Some(later.id()));
}
