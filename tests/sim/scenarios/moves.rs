//! A move, with a fault or a slow request at an exact step of it.

#[path = "../../suite/moves/counter.rs"]
mod counter;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::time::sleep;
use zklb_client::{Client, Event, Events, Loss};
use zklb_server::{Builder, Session};
use zklb_sim::{Cluster, SimServer, eventually};

use self::counter::Counter;
use crate::{ms, on_a_lan};

/// A session on the first of two servers, the second of which makes its handlers by `new_handler`.
async fn pair(
    cluster: &Cluster,
    settings: Builder,
    new_handler: impl Fn(Session) -> Counter + Send + Sync + 'static,
) -> ([SimServer; 2], zklb_client::Session, Events) {
    let old = cluster.serve(settings.clone(), Counter::new);
    let (session, events) = Client::new(cluster.service()).connect_with_events().await.unwrap();
    let servers = [old, cluster.serve(settings, new_handler)];
    cluster.settles(&servers, 1).await;
    (servers, session, events)
}

#[test]
fn a_session_moves_with_requests_outstanding_and_its_last_state_goes_along() {
    for slow in ["100", "2000"] {
        on_a_lan(async move |cluster| {
            // The seat would expire behind the slow request.
            let settings = cluster.settings().hello_timeout(ms(1500));
            let ([old, new], session, mut events) = pair(&cluster, settings, Counter::new).await;
            let mut replies = vec![session.send(slow).await];
            old.stop();
            while session.server() != Some(new.address()) {
                replies.push(session.send("5").await);
                sleep(ms(20)).await;
            }
            replies.push(session.send("0").await);

            let mut handlers = 0;
            for (number, reply) in (1..).zip(replies) {
                let mut event = events.recv().await.unwrap();
                if let Event::Moved { from, to, .. } = event {
                    assert_eq!((from, to), (old.address(), new.address()));
                    handlers += 1;
                    event = events.recv().await.unwrap();
                }
                assert_eq!(event, Event::Push(vec![number].into()));
                assert_eq!(reply.await.unwrap(), [number, handlers][..]);
            }
            assert_eq!(handlers, 1);
        });
    }
}

#[test]
fn a_seat_that_cannot_be_kept_costs_no_request() {
    on_a_lan(async |cluster| {
        let has_broken = Arc::new(AtomicBool::new(false));
        let breaks_once = move |session| {
            assert!(has_broken.swap(true, Ordering::Relaxed), "as asked");
            Counter::new(session)
        };
        let ([old, new], session, mut events) =
            pair(&cluster, cluster.settings(), breaks_once).await;
        let first = session.send("300").await;
        old.stop();
        assert_eq!(first.await.unwrap(), [1, 0][..]);
        events.recv().await;
        let lost = events.recv().await;
        assert!(
            matches!(&lost, Some(Event::Lost { cause: Loss::Broken(why), .. }) if why.contains("a move failed")),
            "{lost:?}"
        );
        assert_eq!(session.call("0").await.unwrap(), [2, 1][..]);
        old.exit().await;
        assert_eq!(cluster.settles(&[new], 1).await, [1]);
    });
}

/// Each millisecond of a move finds the driver in one of its states, and the last ones past them all.
#[test]
fn no_request_fails_or_runs_twice_at_whichever_step_of_a_move_the_next_server_dies() {
    for delay in (0..60).step_by(2) {
        crate::with_seeds(0..1, zklb_sim::Network::LAN, async move |cluster| {
            let ([old, new], session, _events) =
                pair(&cluster, cluster.settings(), Counter::new).await;
            let first = session.send("20").await;
            old.stop();
            sleep(ms(delay)).await;
            new.kill();
            let third = cluster.serve(cluster.settings(), Counter::new);
            assert_eq!(first.await.unwrap(), [1, 0][..]);

            eventually("the session to go on", || session.server() == Some(third.address())).await;
            assert_eq!(session.call("0").await.unwrap()[0], 2, "after {delay} ms");
        });
    }
}
