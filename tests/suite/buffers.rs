//! `--max-buffered`, by the server's own account. `scripts/bench buffers` has the kernel's.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::task::JoinSet;
use zklb_client::Client;
use zklb_localzk::free_port;
use zklb_server::{PushError, Request, Server, Session};
use zklb_testkit::http::metric;
use zklb_testkit::{SlowClient, TestServer, WorkServer, eventually, hello, in_time, shake_hands};
use zklb_wire::{Ask, Frame};

const MIB: usize = 1 << 20;
const LIMIT: usize = 8 * MIB;

async fn buffered(admin: u16) -> usize {
    metric(admin, "zklb_server_buffered_bytes", &[]).await as usize
}

/// Twice as many slow clients as fit are ended in turn, while small requests are answered. Then a large one is.
async fn outlasts(slow_client: SlowClient) {
    let admin = free_port().unwrap();
    let server =
        WorkServer::unregistered(&format!("--max-buffered 8MiB --admin {admin} --access-log -"))
            .await;
    let client = Client::new(vec![server.address()]);
    let _slow_clients = JoinSet::from_iter((0..6).map(|_| slow_client.run(server.port, 2 * MIB)));
    eventually("the buffers to fill", async || buffered(admin).await > LIMIT / 2).await;

    let large = async {
        let session = client.connect().await.unwrap();
        let request = Bytes::from(vec![7; 5 * MIB]);
        assert!(session.call(request.clone()).await.unwrap() == request);
    };
    let small = async {
        let mut answered_while_full = 0;
        while !server.stderr().contains("holds buffers that others wait for") {
            assert_eq!(client.connect().await.unwrap().call("x").await.unwrap(), "x");
            assert!(buffered(admin).await <= LIMIT);
            answered_while_full += 1;
        }
        assert!(answered_while_full > 1);
        server.prints(r#""end":"client_stalled""#).await;
    };
    in_time("the replies", async { tokio::join!(large, small) }).await;
}

#[tokio::test]
async fn sessions_that_never_finish_a_request_are_ended_and_hold_up_no_small_one() {
    outlasts(SlowClient::NeverFinishes).await;
}

#[tokio::test]
async fn sessions_that_never_read_are_ended_and_hold_up_no_small_request() {
    outlasts(SlowClient::NeverReads).await;
}

#[tokio::test]
async fn large_requests_that_do_not_fit_together_or_even_alone_take_turns_and_none_fails() {
    let admin = free_port().unwrap();
    let server = WorkServer::unregistered(&format!("--max-buffered 1MiB --admin {admin}")).await;
    let client = Client::new(vec![server.address()]);
    let echo = async |size: usize| {
        let session = client.connect().await.unwrap();
        let request = Bytes::from(vec![7; size]);
        let replies = [session.send(request.clone()).await, session.send(request.clone()).await];
        assert!(join_all(replies).await.into_iter().all(|reply| reply.unwrap() == request));
        session
    };
    let sizes = [20_000, 100_000, 600_000, 3 * MIB].repeat(8);
    let _sessions = in_time("the replies", join_all(sizes.into_iter().map(echo))).await;
    eventually("idle sessions to hold nothing", async || buffered(admin).await == 0).await;
    assert!(!server.stderr().contains("holds buffers"));
}

#[tokio::test]
async fn handlers_wait_while_unread_replies_fill_the_budget_unless_their_replies_are_small() {
    let large_replies = Arc::new(AtomicUsize::new(0));
    let made = large_replies.clone();
    let server = TestServer::with(Server::builder().max_buffered(LIMIT), move |_| {
        let made = made.clone();
        move |request: Request| {
            let size = if request.payload() == "small" { 1 } else { 6 * MIB };
            made.fetch_add(usize::from(size > 1), Relaxed);
            async move { Ok(Bytes::from(vec![0; size])) }
        }
    })
    .await;
    let session = Client::new(vec![server.address.clone()]).connect().await.unwrap();
    session.call("small").await.unwrap();

    let never_read = |_| SlowClient::NeverReads.run(server.address.port(), 1);
    let _slow_clients = JoinSet::from_iter((0..20).map(never_read));
    eventually("two replies", async || large_replies.load(Relaxed) >= 2).await;
    session.call("small").await.unwrap();
    assert_eq!(large_replies.load(Relaxed), 2);
    eventually("the next, once those are ended", async || large_replies.load(Relaxed) > 2).await;
}

#[tokio::test]
async fn sessions_whose_replies_turn_large_are_held_back_at_twice_the_limit() {
    let made = Arc::new(AtomicUsize::new(0));
    let large_replies = made.clone();
    let server = TestServer::with(Server::builder().max_buffered(LIMIT), move |_| {
        let made = made.clone();
        let mut calls = 0;
        move |_: Request| {
            calls += 1;
            made.fetch_add(usize::from(calls > 1), Relaxed);
            let reply = Bytes::from(vec![0; if calls > 1 { 7 * MIB } else { 1 }]);
            async { Ok(reply) }
        }
    })
    .await;
    let mut links = Vec::new();
    for _ in 0..20 {
        let greeting = hello(Ask::ANY_LOAD, Duration::from_secs(60));
        let link = links.push_mut(shake_hands(server.address.port(), greeting).await.0);
        link.queue(Frame::Request {
            id: 1,
            timeout: None,
            metadata: Default::default(),
            payload: Bytes::new(),
        });
        link.recv().await.unwrap();
    }
    for link in &mut links {
        link.send(Frame::Request {
            id: 2,
            timeout: None,
            metadata: Default::default(),
            payload: Bytes::new(),
        })
        .await
        .unwrap();
    }
    eventually("three replies", async || large_replies.load(Relaxed) >= 3).await;
    assert_eq!(large_replies.load(Relaxed), 3);
}

#[tokio::test]
async fn pushes_to_a_client_that_never_reads_are_refused_and_then_it_is_ended() {
    let (opened, mut sessions) = tokio::sync::mpsc::unbounded_channel::<Session>();
    let server = TestServer::with(Server::builder().max_buffered(MIB), move |session| {
        opened.send(session).unwrap();
        |_: Request| async { Ok(Bytes::new()) }
    })
    .await;
    let _slow_client = JoinSet::from_iter([SlowClient::NeverReads.run(server.address.port(), 1)]);
    let session = sessions.recv().await.unwrap();
    session.push(vec![0; 6 * MIB]).await.unwrap();
    tokio::time::sleep(Duration::from_millis(100)).await;
    assert_eq!(session.try_push("x"), Err(PushError::Full));
    assert_eq!(in_time("the end", session.push("x")).await, Err(PushError::Closed));
}
