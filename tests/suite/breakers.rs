//! Servers that answer, but badly.

use std::num::NonZeroU32;
use std::time::Duration;

use futures_util::StreamExt;
use zklb_client::{BreakerMode, BreakerState, CallError, Client, Event, Loss, Request};
use zklb_localzk::free_port;
use zklb_server::Server;
use zklb_testkit::http::metric;
use zklb_testkit::{
    Behaviour, Cluster, EchoServer, Runner, WorkServer, addresses, counts, eventually,
    eventually_eq, in_time, spread,
};

const ANSWERED: &str = "zklb_client_request_duration_seconds_count";
const FAILED: &str = "zklb_client_request_failures_total";

#[tokio::test(flavor = "multi_thread")]
async fn sessions_leave_a_slow_or_failing_server_and_come_back_when_it_recovers() {
    let cluster = Cluster::shared().await;
    let admin = free_port().unwrap();
    let servers = EchoServer::several(4, Server::builder().register(cluster.service())).await;
    eventually_eq("the records", 4, async || cluster.records().await.len()).await;
    let flags = "--rate 20 --no-retry --timeout 1s --breaker-window 2s --breaker-pause 1s";
    let runner = cluster.runner(40, &format!("{flags} --admin {admin}"));
    runner.landed().await;
    let closed = [&format!(r#"server="{}""#, servers[0].address), r#"state="closed""#];

    for (behaviour, reason) in
        [(Behaviour::Slow(Duration::from_secs(2)), "timed_out"), (Behaviour::Failing, "failed")]
    {
        servers[0].set_behaviour(behaviour);
        eventually_eq("the sessions on it", 0, async || servers[0].count().await).await;
        assert_eq!(metric(admin, "zklb_client_breaker", &closed).await, 0.0);
        assert!(metric(admin, FAILED, &[&format!(r#"reason="{reason}""#)]).await >= 10.0);

        let runs = servers[0].runs();
        let answered = metric(admin, ANSWERED, &[]).await;
        let failed = metric(admin, FAILED, &[]).await;
        eventually("traffic", async || metric(admin, ANSWERED, &[]).await > answered + 3000.0)
            .await;
        assert!(metric(admin, FAILED, &[]).await - failed < 30.0);
        assert!((1..30).contains(&(servers[0].runs() - runs)), "only trials reach it");

        servers[0].set_behaviour(Behaviour::Healthy);
        eventually("its share", async || spread(&counts(&servers).await) <= 2).await;
        assert_eq!(metric(admin, "zklb_client_breaker", &closed).await, 1.0);
    }
    assert_eq!(metric(admin, "zklb_client_breaker_trips_total", &[]).await, 2.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn with_every_server_failing_none_is_shut_out_and_retries_add_at_most_the_budget() {
    let servers = EchoServer::several(3, Server::builder()).await;
    let client = Client::builder(addresses(&servers))
        .retry_floor(0)
        .breaker_pause(Duration::from_millis(200))
        .build();
    let mut sessions = Vec::new();
    for _ in 0..30 {
        sessions.push(client.connect().await.unwrap());
    }
    servers.iter().for_each(|server| server.set_behaviour(Behaviour::Failing));
    let call_all = async || {
        let calls = sessions.iter().map(|session| session.call(Request::idempotent("")));
        futures_util::future::join_all(calls).await
    };
    for _ in 0..50 {
        assert_eq!(call_all().await, vec![Err(CallError::Failed("told to fail".into())); 30]);
    }
    let runs: u64 = servers.iter().map(EchoServer::runs).sum();
    assert!((1750..=1800).contains(&runs), "1,500 requests ran {runs} times");
    assert!(client.breakers().iter().all(|(_, state)| *state != BreakerState::Closed));

    servers.iter().for_each(|server| server.set_behaviour(Behaviour::Healthy));
    eventually_eq("closed breakers, and uneven counts", (true, None), async || {
        assert!(call_all().await.iter().all(Result::is_ok));
        let are_closed = client.breakers().iter().all(|(_, state)| *state == BreakerState::Closed);
        (are_closed, Some(counts(&servers).await).filter(|counts| spread(counts) > 2))
    })
    .await;
}

#[tokio::test]
async fn bad_requests_are_not_retried_get_no_fallback_and_trip_nothing() {
    let servers = EchoServer::several(1, Server::builder()).await;
    let client = Client::new(addresses(&servers));
    let session = client.connect().await.unwrap();
    servers[0].set_behaviour(Behaviour::Rejecting);
    for _ in 0..50 {
        let outcome = session.call_or(Request::idempotent(""), async |_| Ok("stale".into())).await;
        assert_eq!(outcome, Err(CallError::BadRequest("not like that".into())));
    }
    assert_eq!((servers[0].runs(), client.breakers()[0].1), (50, BreakerState::Closed));
}

#[tokio::test]
async fn a_session_does_not_wait_for_a_tripped_servers_hung_handler() {
    let servers = EchoServer::several(2, Server::builder()).await;
    let client = Client::builder(addresses(&servers)).breaker_calls(2).build();
    let (session, events) = client.connect_with_events().await.unwrap();
    let hung = servers.iter().find(|it| session.server().as_ref() == Some(&it.address)).unwrap();
    hung.set_behaviour(Behaviour::Stuck);
    for _ in 0..2 {
        let request = Request::new("").timeout(Duration::from_millis(300));
        assert_eq!(session.call(request).await, Err(CallError::TimedOut));
    }
    assert_eq!(in_time("a reply", session.call("next")).await.unwrap(), "next");
    let fled = async |event| matches!(event, Event::Resumed { cause: Loss::Tripped, .. });
    assert!(in_time("the event", events.any(fled)).await);
    assert_eq!(hung.runs(), 1);
}

#[tokio::test]
async fn neither_a_move_nor_a_cancelled_call_keeps_a_session_behind_a_hung_handler() {
    let servers =
        EchoServer::several(2, Server::builder().drain_timeout(Duration::from_secs(600))).await;
    let client = Client::builder(addresses(&servers)).breaker_calls(2).build();
    let session = client.connect().await.unwrap();
    let hung = servers.iter().find(|it| session.server().as_ref() == Some(&it.address)).unwrap();
    hung.set_behaviour(Behaviour::Stuck);
    let cancelled = session.send("").await;
    eventually_eq("the request", 1, async || hung.runs()).await;
    drop(cancelled);

    hung.stop.cancel();
    let call = async || session.call(Request::new("").timeout(Duration::from_millis(300))).await;
    eventually("a reply", async || call().await.is_ok()).await;
}

#[tokio::test]
async fn a_session_with_nowhere_to_flee_is_short_circuited_until_there_is_room() {
    let servers = EchoServer::several(2, Server::builder().max_connections(NonZeroU32::MIN)).await;
    let client = Client::new(addresses(&servers));
    let session = client.connect().await.unwrap();
    let other = client.connect().await.unwrap();
    let home = session.server();
    let refuge = other.server();
    let monitor = client.monitor();

    client.force_breaker(home.as_ref().unwrap(), BreakerMode::Open);
    assert_eq!(session.call("x").await, Err(CallError::ShortCircuited));
    assert_eq!(session.call_or("x", async |_| Ok("stale".into())).await.unwrap(), "stale");
    for line in [r#"{reason="short_circuited"} 2"#, r#"fallbacks_total{outcome="answered"} 1"#] {
        assert!(monitor.metrics().contains(line), "{line}");
    }

    other.close().await;
    eventually_eq("the flight", refuge, async || session.server()).await;
    assert_eq!(session.call("x").await.unwrap(), "x");
}

#[tokio::test]
async fn a_breaker_is_forced_open_and_back_by_a_live_setting_with_no_request_failed() {
    let cluster = Cluster::shared().await;
    let servers = cluster.servers_with(2, "--no-rebalance").await;
    let runner = cluster.runner(20, "--policy round-robin --rate 20 --no-retry");
    runner.landed().await;
    for (command, share) in [("set breaker=open", 0), ("unset breaker", 10)] {
        cluster.zklb(&format!("config {command} --server {}", servers[0].address())).await.unwrap();
        servers[0].holds(share).await;
    }
    cluster.zklb("config set breaker=open").await.unwrap();
    eventually_eq("warnings", 3, async || runner.stderr().matches("has opened").count()).await;
    assert_eq!(runner.finish_unharmed().await["moves"], 20);
}

#[tokio::test]
async fn failed_dials_open_a_breaker_and_an_answer_closes_it() {
    let alive = WorkServer::unregistered("").await;
    let port = free_port().unwrap();
    let flags = "--breaker-dials 1 --breaker-pause 200ms --policy hash";
    let runner = Runner::fixed(&format!("{},127.0.0.1:{port}", alive.address()), 40, flags);
    runner.logs(&format!("the breaker for 127.0.0.1:{port} has opened")).await;
    alive.holds(40).await;

    let revived = WorkServer::unregistered_on(port, "").await;
    runner.logs(&format!("the breaker for 127.0.0.1:{port} has closed")).await;
    eventually("its keys", async || revived.count().await > 5).await;
}
