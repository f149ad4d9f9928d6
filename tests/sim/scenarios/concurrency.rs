//! Concurrent sessions with slow calls, through offers, stops and crashes.

use std::future::pending;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};
use zklb_client::{CallError, Client, Request, Session};
use zklb_server::Builder;
use zklb_sim::{Cluster, SimServer, eventually};

use crate::{QUIET, ms, on_a_lan};

/// Answers a number of milliseconds after that long, and anything else never.
fn start(cluster: &Cluster, settings: Builder) -> SimServer {
    SimServer::concurrent(cluster.host("server"), settings.stateless(true), 8, |_| {
        async |request: zklb_server::Request| {
            match String::from_utf8_lossy(request.payload()).parse() {
                Ok(millis) => sleep(ms(millis)).await,
                Err(_) => pending().await,
            }
            Ok(request.into_payload())
        }
    })
}

/// The longest that a quick call takes, over `time`.
async fn longest_wait(session: &Session, time: Duration) -> Duration {
    let until = Instant::now() + time;
    let mut longest = Duration::ZERO;
    while Instant::now() < until {
        let began = Instant::now();
        session.call("5").await.unwrap();
        longest = longest.max(began.elapsed());
    }
    longest
}

#[test]
fn a_stop_holds_no_call_up_for_a_slow_one_which_has_the_whole_drain_timeout() {
    on_a_lan(async |cluster| {
        let old = start(&cluster, cluster.settings());
        let session = Client::new(cluster.service()).connect().await.unwrap();
        let new = start(&cluster, cluster.settings());
        let slow = session.send("9000").await;
        let hung = session.send("never").await;
        let again = session.send(Request::idempotent("12000")).await;
        sleep(ms(1000)).await;

        old.stop();
        assert!(longest_wait(&session, QUIET).await < ms(100));
        assert_eq!((session.server(), old.is_running()), (Some(new.address()), false));
        assert_eq!((slow.await, hung.await), (Ok("9000".into()), Err(CallError::Interrupted)));
        assert_eq!(again.await, Ok("12000".into()));
    });
}

#[test]
fn a_session_that_finds_no_seat_in_a_stop_leaves_its_slow_call_behind_too() {
    on_a_lan(async |cluster| {
        let old = start(&cluster, cluster.settings());
        let session = Client::new(cluster.service()).connect().await.unwrap();
        let slow = session.send("9000").await;
        old.stop();
        assert!(longest_wait(&session, ms(4000)).await < ms(100));

        sleep(ms(2000)).await;
        let new = start(&cluster, cluster.settings());
        session.call("0").await.unwrap();
        assert!(old.is_running() && session.server() == Some(new.address()));
        assert_eq!(slow.await, Ok("9000".into()));
    });
}

#[test]
fn sessions_with_slow_calls_move_for_balance_only_when_those_have_ended() {
    on_a_lan(async |cluster| {
        let old = start(&cluster, cluster.settings());
        let client = Client::new(cluster.service());
        let mut calls = Vec::new();
        for _ in 0..20 {
            let session = client.connect().await.unwrap();
            calls.push((session.send("30000").await, session));
        }
        sleep(ms(1000)).await;
        let new = start(&cluster, cluster.settings());
        assert!(longest_wait(&calls[0].1, QUIET).await < ms(100));
        assert_eq!((old.count(), new.count()), (20, 0));

        for (reply, _) in &mut calls {
            reply.await.unwrap();
        }
        eventually("the servers to level", || new.count() >= 9).await;
    });
}

#[test]
fn a_crash_interrupts_only_the_calls_that_were_within_the_bound() {
    on_a_lan(async |cluster| {
        let old = start(&cluster, cluster.settings());
        let session = Client::new(cluster.service()).connect().await.unwrap();
        let _new = start(&cluster, cluster.settings());
        let mut replies = Vec::new();
        for _ in 0..20 {
            replies.push(session.send("2000").await);
        }
        sleep(ms(1000)).await;
        old.kill();
        for (index, reply) in replies.into_iter().enumerate() {
            assert_eq!(reply.await.err(), (index < 8).then_some(CallError::Interrupted));
        }
    });
}

#[test]
fn a_session_whose_bound_is_filled_by_hung_calls_that_were_given_up_starts_afresh() {
    on_a_lan(async |cluster| {
        let _server = start(&cluster, cluster.settings());
        let session = Client::new(cluster.service()).connect().await.unwrap();
        for _ in 0..8 {
            timeout(ms(100), session.call("never")).await.unwrap_err();
        }
        let began = Instant::now();
        timeout(ms(100), session.call("0")).await.unwrap_err();
        timeout(QUIET, session.call("0")).await.unwrap().unwrap();
        assert!(began.elapsed() > ms(9000));
    });
}

#[test]
fn a_straggler_that_fails_while_there_is_no_server_ends() {
    on_a_lan(async |cluster| {
        let failing = |_| async |_| Err(sleep(ms(8000)).map(|()| "no").await.into());
        let server = SimServer::concurrent(cluster.host("server"), cluster.settings(), 8, failing);
        let session = Client::new(cluster.service()).connect().await.unwrap();
        let reply = session.send(Request::idempotent("")).await;
        server.stop();
        assert_eq!(timeout(QUIET, reply).await.unwrap(), Err(CallError::Failed("no".into())));
    });
}

#[test]
fn a_short_drain_timeout_leaves_time_to_hand_back_what_has_not_begun() {
    on_a_lan(async |cluster| {
        let old = start(&cluster, cluster.settings().drain_timeout(ms(600)));
        let session = Client::new(cluster.service()).connect().await.unwrap();
        let _hung = session.send("never").await;
        old.stop();
        sleep(ms(400)).await;
        let unread = session.send("0").await;
        old.exit().await;
        let _new = start(&cluster, cluster.settings());
        assert_eq!(unread.await, Ok("0".into()));
    });
}
