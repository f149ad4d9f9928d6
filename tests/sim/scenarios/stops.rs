//! Stopping and cancelling leave nothing held, and fail nothing that had not begun.

use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::sleep;
use zklb_client::{CallError, Client, ConnectError, Policy};
use zklb_server::{Bytes, NotReady, Request};
use zklb_sim::{Cluster, SimServer, eventually, eventually_eq};

use crate::{ms, on_a_lan};

#[test]
fn a_server_whose_future_is_dropped_gives_everything_up_though_its_monitor_is_kept() {
    for ha in [false, true] {
        on_a_lan(async move |cluster| {
            let settings = cluster.settings().ha(ha);
            let server = settings
                .clone()
                .advertise(cluster.world.own_ip.into(), None)
                .bind(Cluster::PORT)
                .await
                .unwrap();
            let monitor = server.monitor();
            let serving =
                spawn_local(server.serve(|_| |_: Request| async { Ok(Bytes::new()) }, pending()));
            eventually("it to be ready", || monitor.ready().is_ok()).await;

            serving.abort();
            sleep(ms(100)).await;
            assert_eq!(
                (monitor.ready(), cluster.model.statistics().ephemerals),
                (Err(NotReady::Draining), 0)
            );
            cluster.server(settings).await;
        });
    }
}

/// A server that notes each request as it begins, and takes as many milliseconds over it as the request says.
fn slow_server(
    cluster: &Cluster,
    drain_timeout: Duration,
    begun: &Arc<Mutex<Vec<u64>>>,
) -> SimServer {
    let begun = begun.clone();
    cluster.serve(cluster.settings().drain_timeout(drain_timeout), move |_| {
        let begun = begun.clone();
        move |request: Request| {
            begun.lock().unwrap().push(request.id());
            let time = str::from_utf8(request.payload()).unwrap().parse().unwrap();
            async move {
                sleep(Duration::from_millis(time)).await;
                Ok(Bytes::new())
            }
        }
    })
}

/// Stops a server under these pipelined requests. Returns the ids of those that failed, and of each that began.
async fn stop_under(
    cluster: &Cluster,
    drain_timeout: Duration,
    requests: Vec<zklb_client::Request>,
) -> (Vec<u64>, Vec<u64>) {
    let begun = Arc::default();
    let first = slow_server(cluster, drain_timeout, &begun);
    let session = Client::builder(cluster.service())
        .timeout(None)
        .retries(0)
        .build()
        .connect()
        .await
        .unwrap();
    let _second = slow_server(cluster, drain_timeout, &begun);
    let mut replies = Vec::new();
    for request in requests {
        replies.push(session.send(request).await);
    }
    sleep(ms(50)).await;
    first.stop();
    let outcomes = (1..).zip(join_all(replies).await);
    let failures = outcomes.filter_map(|(id, outcome)| Some((id, outcome.err()?)));
    let failed = failures.inspect(|(_, error)| assert_eq!(*error, CallError::Interrupted));
    let failed = failed.map(|(id, _)| id).collect();
    (failed, begun.lock().unwrap().clone())
}

#[test]
fn pipelined_requests_that_have_not_begun_at_a_stop_run_once_on_the_next_server() {
    on_a_lan(async |cluster| {
        let requests = vec![zklb_client::Request::new("100"); 200];
        assert_eq!(
            stop_under(&cluster, ms(10_000), requests).await,
            (vec![], Vec::from_iter(1..=200))
        );
    });
}

#[test]
fn a_request_that_outlasts_the_drain_timeout_fails_alone_or_is_retried_in_its_place() {
    on_a_lan(async |cluster| {
        let requests = ["20000", "1", "1"].map(zklb_client::Request::new).into();
        assert_eq!(stop_under(&cluster, ms(10_000), requests).await, (vec![1], vec![1, 2, 3]));
    });
    on_a_lan(async |cluster| {
        let requests = ["20000", "9", "9"].map(zklb_client::Request::new).into();
        assert_eq!(stop_under(&cluster, ms(200), requests).await, (vec![1], vec![1, 2, 3]));
    });
    on_a_lan(async |cluster| {
        let requests = ["20000", "1", "1"].map(zklb_client::Request::idempotent).into();
        assert_eq!(stop_under(&cluster, ms(10_000), requests).await, (vec![], vec![1, 1, 2, 3]));
    });
}

#[test]
fn keys_that_a_policy_has_no_server_for_fail_alone() {
    on_a_lan(async |cluster| {
        let _server = cluster.server(cluster.settings()).await;
        let policy = Policy::custom(|key, _| (key == b"placed").then_some(0.0));
        let client =
            Client::builder(cluster.service()).policy(policy).connect_timeout(ms(2000)).build();
        eventually_eq("the directory", 1, || client.sessions_by_server().len()).await;
        let homeless = client.with_key("homeless");
        let failing = Vec::from_iter((0..200).map(|_| {
            let homeless = homeless.clone();
            spawn_local(async move { homeless.connect().await })
        }));
        for _ in 0..20 {
            sleep(ms(37)).await;
            let placed = client.with_key("placed");
            tokio::time::timeout(ms(30), placed.connect()).await.unwrap().unwrap();
        }
        for outcome in join_all(failing).await {
            let error = outcome.unwrap().unwrap_err();
            assert!(
                matches!(error, ConnectError::NoServers { .. })
                    && error.to_string().contains("this key"),
                "{error}"
            );
        }
    });
}
