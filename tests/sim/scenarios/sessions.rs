//! One session's requests and pushes, where the outcome depends on the time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::sleep;
use zklb_client::{CallError, Client, Event, Loss};
use zklb_server::{Bytes, Handler, PushError, Request, Session};
use zklb_sim::{Network, eventually_eq};

use crate::{QUIET, ms, on_a_lan, with_seeds};

/// Logs each request under `name`, and echoes it once `gate` has a permit.
fn gated(
    name: usize,
    gate: &Arc<Semaphore>,
    log: &mpsc::UnboundedSender<(u64, usize)>,
) -> impl Handler + Clone + Sync + use<> {
    let gate = gate.clone();
    let log = log.clone();
    move |request: Request| {
        log.send((request.id(), name)).unwrap();
        let gate = gate.clone();
        async move { Ok(gate.acquire().await.map(|_| request.into_payload())?) }
    }
}

#[test]
fn a_stopping_server_answers_what_it_accepted_and_the_rest_runs_once_elsewhere() {
    const DRAIN_TIMEOUT: Duration = ms(6000);
    on_a_lan(async |cluster| {
        let (log, mut ran) = mpsc::unbounded_channel();
        let gate = Arc::new(Semaphore::new(0));
        let servers = [0, 1].map(|name| {
            let handler = gated(name, &gate, &log);
            cluster.serve(cluster.settings().drain_timeout(DRAIN_TIMEOUT), move |_| handler.clone())
        });
        cluster.settles(&servers, 0).await;
        let (session, mut events) =
            Client::new(cluster.service()).connect_with_events().await.unwrap();

        let mut replies = Vec::new();
        for _ in 0..1000 {
            replies.push(session.send(vec![0; 100]).await);
        }
        let (_, first_server) = ran.recv().await.unwrap();
        servers[first_server].stop();
        // The session cannot move while replies are outstanding, and so it gets a goodbye.
        sleep(DRAIN_TIMEOUT * 3 / 5).await;
        gate.add_permits(1);
        assert!(join_all(replies).await.iter().all(Result::is_ok));
        servers[first_server].exit().await;

        let rest: Vec<_> = std::iter::from_fn(|| ran.try_recv().ok()).collect();
        assert!(rest.iter().map(|(id, _)| *id).eq(2..=1000));
        assert!(rest[0].1 == first_server && rest[998].1 != first_server);
        assert!(matches!(events.recv().await, Some(Event::Lost { cause: Loss::Drained, .. })));
    });
}

#[test]
fn a_server_drops_the_requests_that_are_late_and_the_session_goes_on() {
    on_a_lan(async |cluster| {
        let (log, ran) = mpsc::unbounded_channel();
        let gate = Arc::new(Semaphore::new(0));
        let handler = gated(0, &gate, &log);
        let _server = cluster.serve(cluster.settings(), move |_| handler.clone());
        let session =
            Client::builder(cluster.service()).timeout(ms(300)).build().connect().await.unwrap();
        let late = [session.send("runs").await, session.send("dropped").await];
        let patient =
            session.send(zklb_client::Request::new("patient").timeout(Duration::MAX)).await;
        assert_eq!(join_all(late).await, [Err(CallError::TimedOut), Err(CallError::TimedOut)]);

        sleep(ms(300)).await;
        gate.add_permits(1);
        assert_eq!((patient.await.unwrap(), ran.len()), ("patient".into(), 2));
    });
}

#[test]
fn unread_events_push_back_on_the_server_and_lose_nothing() {
    const PUSHES: u32 = 2000;
    with_seeds(0..1, Network { window: 16, ..Network::LAN }, async |cluster| {
        let (handles, mut opened) = mpsc::unbounded_channel();
        let _server = cluster.serve(cluster.settings(), move |session: Session| {
            handles.send(session).unwrap();
            |request: Request| async { Ok(request.into_payload()) }
        });
        let (session, mut events) =
            Client::new(cluster.service()).connect_with_events().await.unwrap();
        let handle = opened.recv().await.unwrap();
        let pushed = Arc::new(AtomicU32::new(0));
        let payload = |n: u32| Bytes::from(n.to_be_bytes().repeat(16 * 1024));
        let pusher = handle.clone();
        let progress = pushed.clone();
        tokio::spawn(async move {
            for n in 0..PUSHES {
                pusher.push(payload(n)).await.unwrap();
                progress.fetch_add(1, Ordering::Relaxed);
            }
        });

        // Not for so long that the server gives up on a client that reads nothing.
        sleep(QUIET / 5).await;
        assert!(pushed.load(Ordering::Relaxed) < PUSHES / 10);
        for n in 0..PUSHES {
            assert!(events.recv().await == Some(Event::Push(payload(n))), "push {n}");
        }
        session.close().await;
        eventually_eq("a push", Err(PushError::Closed), || handle.try_push("late")).await;
    });
}
