//! Deadlines, the bulkhead, shedding, scopes and tower.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use futures_util::future::{join, join_all};
use futures_util::{FutureExt, poll};
use tower::{Service, ServiceBuilder, ServiceExt};
use zklb_client::{Bytes, CallError, Client, Request};
use zklb_localzk::free_port;
use zklb_server::{Concurrent, Failure, Handler, Rejection, Server};
use zklb_testkit::http::metric;
use zklb_testkit::{
    Behaviour, Cluster, EchoServer, Fault, Process, Proxy, TestServer, addresses, binary,
    eventually, eventually_eq, in_time,
};

const BRIEF: Duration = Duration::from_millis(300);

async fn stuck(settings: zklb_server::Builder) -> (EchoServer, zklb_client::Builder) {
    let server = EchoServer::start(settings).await;
    server.set_behaviour(Behaviour::Stuck);
    let client = Client::builder(vec![server.address.clone()]);
    (server, client)
}

#[tokio::test]
async fn a_handler_sees_the_deadline_and_the_same_id_on_each_retry() {
    let server = TestServer::start(|_| {
        let mut ids = Vec::new();
        move |request: zklb_server::Request| {
            ids.push(request.id());
            let left = request.deadline().map(|at| (at - Instant::now()).as_secs() / 60);
            std::future::ready(match ids.len() {
                1 | 2 => Err(Rejection::Overloaded.into()),
                _ => Ok(format!("{ids:?} {left:?}").into()),
            })
        }
    })
    .await;
    let session = Client::new(vec![server.address.clone()]).connect().await.unwrap();
    let timed = Request::new("").timeout(Duration::from_secs(599));
    assert_eq!(session.call(timed).await.unwrap(), "[1, 1, 1] Some(9)");
    assert_eq!(session.call("").await.unwrap(), "[1, 1, 1, 2] None");
}

#[tokio::test]
async fn an_error_with_the_text_of_one_of_ours_is_a_failure_like_any_other() {
    let fail_once = |_| {
        let mut last_id = 0;
        move |request: zklb_server::Request| {
            let is_retry = std::mem::replace(&mut last_id, request.id()) == request.id();
            let text = String::from_utf8_lossy(request.payload()).into_owned();
            std::future::ready(if is_retry { Ok("retried".into()) } else { Err(text.into()) })
        }
    };
    let server = TestServer::start(fail_once).await;
    let session = Client::new(vec![server.address.clone()]).connect().await.unwrap();
    for text in [
        "the request was cancelled at the server",
        "the server stopped before the request was done",
    ] {
        assert_eq!(in_time(text, session.call(text)).await, Err(CallError::Failed(text.into())));
        assert_eq!(
            in_time(text, session.call(Request::idempotent(text))).await.unwrap(),
            "retried"
        );
    }
}

#[tokio::test]
async fn a_rejection_keeps_its_meaning_inside_other_errors() {
    let reject = async |request: zklb_server::Request| {
        let bad = Rejection::bad_request("no such item");
        Err::<_, Failure>(match &request.payload()[..] {
            b"anyhow" => anyhow::Error::from(bad).into(),
            b"context" => anyhow::Error::from(bad).context("in the cart").into(),
            b"io" => std::io::Error::other(bad).into(),
            _ => anyhow::Error::from(Rejection::Overloaded).into(),
        })
    };
    let server = TestServer::start(move |_| reject).await;
    let session = Client::new(vec![server.address.clone()]).connect().await.unwrap();
    for wrapper in ["anyhow", "context", "io"] {
        assert_eq!(session.call(wrapper).await, Err(CallError::BadRequest("no such item".into())));
    }
    assert_eq!(session.call("busy").await, Err(CallError::Overloaded));
}

#[tokio::test]
async fn middleware_works_inside_concurrent_and_is_an_error_around_it() {
    #[derive(Clone)]
    struct Logged<H>(H);

    impl<H: Handler> Handler for Logged<H> {
        async fn handle(&mut self, request: zklb_server::Request) -> Result<Bytes, Failure> {
            self.0.handle(request).await
        }
    }

    let echo = async |request: zklb_server::Request| Ok(request.into_payload());
    let call = async |server: TestServer| {
        Client::new(vec![server.address]).connect().await.unwrap().call("hi").await
    };
    let inside = TestServer::start(move |_| Concurrent::new(Logged(echo), 8)).await;
    assert_eq!(call(inside).await.unwrap(), "hi");
    let around = TestServer::start(move |_| Logged(Concurrent::new(echo, 8))).await;
    let error = call(around).await.unwrap_err().to_string();
    assert!(error.contains("must be the outermost handler"), "{error}");
}

#[tokio::test]
async fn a_request_times_out_between_servers_too_and_a_timeout_holds_up_no_close() {
    let (server, client) = stuck(Server::builder().drain_timeout(BRIEF)).await;
    let client = client.timeout(BRIEF).connect_timeout(Duration::from_secs(600)).build();
    let session = client.connect().await.unwrap();
    let closing = client.connect().await.unwrap();
    assert_eq!(closing.call("").await, Err(CallError::TimedOut));
    closing.clone().close().await;
    assert_eq!(closing.call("").await, Err(CallError::Closed));

    server.stop.cancel();
    eventually_eq("the loss", None, async || session.server()).await;
    assert_eq!(session.call("").await, Err(CallError::Expired));
}

#[tokio::test]
async fn the_bulkhead_spans_sessions_queues_a_few_and_rejects_the_rest_at_once() {
    let (server, client) = stuck(Server::builder()).await;
    let client = client.max_in_flight(NonZeroU32::new(2)).max_queued(1).build();
    let one = client.connect().await.unwrap();
    let two = client.connect().await.unwrap();
    let flying = [one.send("a").await, two.send("b").await];
    assert_eq!(one.call(Request::new("").timeout(BRIEF)).await, Err(CallError::Expired));

    let mut queued = Box::pin(one.call("c"));
    assert!(poll!(&mut queued).is_pending());
    assert_eq!(two.call("d").now_or_never(), Some(Err(CallError::Rejected)));

    server.set_behaviour(Behaviour::Healthy);
    assert_eq!(join_all(flying).await, [Ok("a".into()), Ok("b".into())]);
    assert_eq!((queued.await.unwrap(), server.runs()), ("c".into(), 3));
}

#[tokio::test]
async fn a_server_sheds_what_is_over_its_limit_without_running_it() {
    let (server, client) = stuck(Server::builder().max_requests(NonZeroU32::MIN)).await;
    let client = client.build();
    let one = client.connect().await.unwrap();
    let two = client.connect().await.unwrap();
    let running = one.send("a").await;
    let monitor = client.monitor();
    eventually_eq("the first request", 1, async || server.runs()).await;

    let error = two.call("b").await.unwrap_err();
    assert_eq!((error.may_have_run(), error), (false, CallError::Overloaded));
    assert!(monitor.metrics().contains(r#"retries_total{outcome="sent"} 2"#));
    server.set_behaviour(Behaviour::Healthy);
    running.await.unwrap();
    assert_eq!((two.call("b").await.unwrap(), server.runs()), ("b".into(), 2));
}

#[tokio::test]
async fn a_scope_makes_identical_idempotent_calls_once_and_keeps_no_failure() {
    let server = EchoServer::start(Server::builder()).await;
    let client = Client::builder(vec![server.address.clone()]).retries(0).build();
    let session = client.connect().await.unwrap();
    let scope = session.scope();
    let get = |text| scope.call(Request::idempotent(text));

    server.set_behaviour(Behaviour::Failing);
    assert!(matches!(join(get("a"), get("a")).await, (Err(_), Err(_))));
    server.set_behaviour(Behaviour::Healthy);
    let replies = join_all(["a", "b", "a"].map(get)).await;
    assert_eq!(replies, ["a", "b", "a"].map(|text| Ok(text.into())));
    assert_eq!((get("b").await.unwrap(), server.runs()), ("b".into(), 3));

    assert!(matches!(join(scope.call("put"), scope.call("put")).await, (Ok(_), Ok(_))));
    assert_eq!((get("b").await.unwrap(), server.runs()), ("b".into(), 6));

    let mut cancelled = Box::pin(get("c"));
    let mut waiting = Box::pin(get("c"));
    assert!(poll!(&mut cancelled).is_pending() && poll!(&mut waiting).is_pending());
    drop(cancelled);
    assert_eq!(waiting.await.unwrap(), "c");
}

#[tokio::test]
async fn a_client_makes_sessions_that_go_under_towers_layers() {
    let servers = EchoServer::several(1, Server::builder()).await;
    let session = Client::new(addresses(&servers)).oneshot(()).await.unwrap();
    let mut service = ServiceBuilder::new()
        .concurrency_limit(1)
        .map_request(|number: u32| Request::idempotent(number.to_string()))
        .service(session);
    assert_eq!(service.ready().await.unwrap().call(7).await.unwrap(), "7");
}

#[tokio::test]
async fn live_settings_turn_the_timeout_the_bulkhead_and_shedding_on_and_off() {
    let cluster = Cluster::shared().await;
    let admin = free_port().unwrap();
    let (server, _) = stuck(Server::builder().register(cluster.service())).await;
    let runner = cluster.runner(3, &format!("--rate 20 --fallback none --admin {admin}"));
    runner.landed().await;
    for (settings, reason) in [
        ("timeout=100ms", "timed_out"),
        ("timeout=off max-in-flight=1", "rejected"),
        ("max-in-flight=off max-requests=1 retries=0", "overloaded"),
    ] {
        cluster.zklb(&format!("config set {settings}")).await.unwrap();
        if reason == "overloaded" {
            server.set_behaviour(Behaviour::Slow(BRIEF));
        }
        let reason = &format!(r#"reason="{reason}""#);
        let failures =
            async || metric(admin, "zklb_client_request_failures_total", &[reason]).await;
        eventually(reason, async || failures().await > 0.0).await;
    }
    server.set_behaviour(Behaviour::Healthy);
    assert!(metric(admin, "zklb_client_fallbacks_total", &[]).await >= 3.0);
    let summary = runner.finish().await;
    assert!(summary["failed"] != 0 && summary["fallbacks"] == summary["failed"], "{summary}");
}

#[tokio::test]
async fn a_line_whose_reply_is_lost_runs_again_only_if_it_is_said_to_be_idempotent() {
    let python = || {
        let mut python = std::process::Command::new("python3");
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/zklb_client.py"));
        python
    };
    for idempotent in [false, true] {
        let mut console = binary("client-runner");
        console.arg("--servers");
        for mut command in [console, python()] {
            let (server, _) = stuck(Server::builder()).await;
            let proxy = Proxy::start(server.address.port());
            command.arg(proxy.address()).args(idempotent.then_some("--idempotent"));
            let mut console = Process::spawn(&mut command);
            console.write("pay 100\n");
            eventually_eq("the payment", 1, async || server.runs()).await;

            proxy.abandon(Fault::Reset);
            console.logs("lost").await;
            server.set_behaviour(Behaviour::Healthy);
            assert_eq!(console.exit().await.success(), idempotent, "{command:?}");
            assert_eq!(server.runs(), if idempotent { 2 } else { 1 });
            assert_eq!(console.stderr().contains("may have run"), !idempotent);
        }
    }
}

#[tokio::test]
async fn the_console_prints_the_fallback_in_place_of_a_late_reply() {
    let (server, _) = stuck(Server::builder()).await;
    let mut console = binary("client-runner");
    console.args(["--servers", &server.address.to_string(), "--timeout", "100ms"]);
    let mut console = Process::spawn(console.args(["--fallback", "try later"]));
    console.write("hello\n");
    assert!(console.exit().await.success());
    assert_eq!(console.stdout(), "try later\n");
    assert!(console.stderr().contains("timed out"));
}
