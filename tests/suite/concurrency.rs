//! Requests of one session side by side, and their cancellation.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::poll;
use tokio::sync::{Semaphore, mpsc};
use zklb_client::{BreakerState, CallError, Client, Event, Request};
use zklb_server::{Builder, Concurrent, Handler, Server, Session};
use zklb_testkit::{Cluster, Process, Signal, TestServer, eventually, eventually_eq, in_time};

/// A handler that does as it is told, and reports on the requests that wait.
struct Script {
    gate: Arc<Semaphore>,
    sender: mpsc::UnboundedSender<&'static str>,
    reports: mpsc::UnboundedReceiver<&'static str>,
}

impl Script {
    fn new() -> Self {
        let (sender, reports) = mpsc::unbounded_channel();
        Self { gate: Semaphore::new(0).into(), sender, reports }
    }

    fn handlers(&self) -> impl Fn(Session) -> Scripted + use<> {
        let gate = self.gate.clone();
        let reports = self.sender.clone();
        move |session| Scripted { session, gate: gate.clone(), reports: reports.clone() }
    }

    async fn serve(&self, settings: Builder, limit: usize) -> TestServer {
        let new_handler = self.handlers();
        TestServer::with(settings, move |session| Concurrent::new(new_handler(session), limit))
            .await
    }

    async fn reports(&mut self, expected: &str) {
        assert_eq!(in_time(expected, self.reports.recv()).await, Some(expected));
    }
}

#[derive(Clone)]
struct Scripted {
    session: Session,
    gate: Arc<Semaphore>,
    reports: mpsc::UnboundedSender<&'static str>,
}

impl Handler for Scripted {
    async fn handle(
        &mut self,
        request: zklb_server::Request,
    ) -> Result<zklb_server::Bytes, zklb_server::Failure> {
        match &request.payload()[..] {
            b"wait" => {
                self.reports.send("waits")?;
                self.gate.acquire().await?.forget();
            }
            b"wait unless cancelled" => {
                self.reports.send("waits")?;
                let cancelled = request.unless_cancelled(pending::<()>()).await;
                self.reports.send("cancelled")?;
                cancelled?;
            }
            b"state" => return Ok(self.session.state_from_client().cloned().unwrap_or_default()),
            b"panic" => panic!("as told"),
            _ => self.session.leave_state(request.payload().clone())?,
        }
        Ok(request.into_payload())
    }
}

#[tokio::test]
async fn with_one_call_hung_the_others_are_answered_and_the_session_can_be_drained() {
    let cluster = Cluster::shared().await;
    let mut script = Script::new();
    let settings = Server::builder().register(cluster.service());
    let old = script.serve(settings.clone(), 8).await;
    let (session, mut events) = Client::new(cluster.service()).connect_with_events().await.unwrap();
    let hung = session.send("wait").await;
    script.reports("waits").await;
    let others = join_all((0..100).map(|number| session.call(number.to_string())));
    assert!(in_time("the other calls", others).await.iter().all(Result::is_ok));
    session.call("last").await.unwrap();

    let new = script.serve(settings, 8).await;
    cluster.has_children(&cluster.folder(), 2).await;
    cluster.zklb(&format!("drain {}", old.address)).await.unwrap();
    assert!(matches!(events.recv().await, Some(Event::Moved { .. })));
    assert_eq!((old.count().await, new.count().await), (0, 1));
    assert_eq!(session.call("state").await.unwrap(), "last");

    // The hung call still gets its reply after the drain.
    script.gate.add_permits(1);
    assert_eq!(in_time("the hung call", hung).await.unwrap(), "wait");
}

#[tokio::test]
async fn a_drain_waits_for_stragglers_and_cuts_none_even_if_its_caller_has_given_up() {
    const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
    let cluster = Cluster::shared().await;
    let mut script = Script::new();
    let settings = Server::builder().register(cluster.service()).drain_timeout(DRAIN_TIMEOUT);
    let old = script.serve(settings.clone(), 8).await;
    let client = Client::new(cluster.service());
    let patient = client.connect().await.unwrap();
    let hasty = client.connect().await.unwrap();
    let awaited = patient.send("wait").await;
    script.reports("waits").await;
    let given_up = hasty.send("wait").await;
    script.reports("waits").await;
    let new = script.serve(settings, 8).await;
    cluster.has_children(&cluster.folder(), 2).await;

    let drain = format!("drain {} --wait", old.address);
    let mut wait = Process::spawn(&mut cluster.command("zklb", &drain));
    eventually_eq("the counts", [0, 2], async || [old.count().await, new.count().await]).await;
    drop(given_up);
    let error = cluster.zklb(&format!("{drain} --timeout 1s")).await.unwrap_err();
    assert!(error.contains("has 2 sessions left"), "{error}");
    assert!(cluster.zklb("status").await.unwrap().contains("draining, 2 finishing"));
    assert!(wait.is_running());

    script.gate.add_permits(2);
    assert_eq!(in_time("the straggler", awaited).await.unwrap(), "wait");
    assert!(wait.exit().await.success());
    assert_eq!(script.gate.available_permits(), 0);
}

#[tokio::test]
async fn no_more_requests_run_at_once_than_the_bound() {
    let mut script = Script::new();
    let server = script.serve(Server::builder(), 2).await;
    let session = Client::new(vec![server.address.clone()]).connect().await.unwrap();
    let waiting = [session.send("wait").await, session.send("wait").await];
    script.reports("waits").await;
    script.reports("waits").await;
    let third = Request::new("third").timeout(Duration::from_millis(200));
    assert_eq!(session.call(third).await, Err(CallError::Expired));

    script.gate.add_permits(1);
    assert_eq!(in_time("a call", session.call("fourth")).await.unwrap(), "fourth");
    script.gate.add_permits(1);
    assert!(join_all(waiting).await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_drop_a_deadline_and_a_client_that_goes_cancel_what_the_handler_allows() {
    let mut script = Script::new();
    let ordered = TestServer::start(script.handlers()).await;
    for server in [script.serve(Server::builder(), 1).await, ordered] {
        let client = Client::new(vec![server.address.clone()]);
        let session = client.connect().await.unwrap();
        // This many cancelled calls would open the breaker, if they counted as failures.
        for _ in 0..50 {
            let call = session.send("wait unless cancelled").await;
            script.reports("waits").await;
            drop(call);
            script.reports("cancelled").await;
        }
        assert_eq!(client.breakers()[0].1, BreakerState::Closed);

        let timed = Request::new("wait unless cancelled").timeout(Duration::from_secs(1));
        assert_eq!(session.call(timed).await, Err(CallError::TimedOut));
        script.reports("waits").await;
        script.reports("cancelled").await;

        // This handler does not allow cancellation, so it runs to its end and takes the permit.
        let call = session.send("wait").await;
        script.reports("waits").await;
        drop(call);
        script.gate.add_permits(1);
        assert_eq!(in_time("a call", session.call("next")).await.unwrap(), "next");
        assert_eq!(script.gate.available_permits(), 0);

        let call = session.send("wait unless cancelled").await;
        script.reports("waits").await;
        drop((session, call));
        script.reports("cancelled").await;
    }
}

#[tokio::test]
async fn a_scope_keeps_no_reply_that_has_overtaken_a_write_even_if_that_is_given_up() {
    let gate = Arc::new(Semaphore::new(0));
    let value = Arc::new(AtomicU8::new(0));
    let shared = (gate.clone(), value.clone());
    let handler = move |request: zklb_server::Request| {
        let (gate, value) = shared.clone();
        async move {
            if request.payload() == "add" {
                gate.acquire().await?.forget();
                value.fetch_add(1, Ordering::Relaxed);
            }
            Ok(value.load(Ordering::Relaxed).to_string().into())
        }
    };
    let server = TestServer::start(move |_| Concurrent::new(handler.clone(), 8)).await;
    let scope = Client::new(vec![server.address.clone()]).connect().await.unwrap().scope();
    let read = async || scope.call(Request::idempotent("get")).await.unwrap();

    let mut write = Box::pin(scope.call("add"));
    assert!(poll!(&mut write).is_pending());
    assert_eq!(read().await, "0");
    gate.add_permits(1);
    write.await.unwrap();
    assert_eq!(read().await, "1");

    let mut write = Box::pin(scope.call("add"));
    assert!(poll!(&mut write).is_pending());
    assert_eq!(read().await, "1");
    drop(write);
    assert_eq!(read().await, "1");
    gate.add_permits(1);
    eventually_eq("the write", 2, async || value.load(Ordering::Relaxed)).await;
    assert_eq!(read().await, "2");
}

#[tokio::test]
async fn a_panic_costs_only_its_own_request() {
    let mut script = Script::new();
    let server = script.serve(Server::builder(), 8).await;
    let session = Client::new(vec![server.address.clone()]).connect().await.unwrap();
    let bystander = session.send("wait").await;
    script.reports("waits").await;
    assert_eq!(session.call("panic").await, Err(CallError::Panicked));
    assert_eq!(in_time("a new handler", session.call("next")).await.unwrap(), "next");
    script.gate.add_permits(1);
    assert_eq!(in_time("the bystander", bystander).await.unwrap(), "wait");
}

#[tokio::test]
async fn a_rolling_restart_between_ordered_and_concurrent_servers_fails_no_request() {
    let cluster = Cluster::shared().await;
    let mut server = cluster.server("").await;
    let client = Client::new(cluster.service());
    let stop = Arc::new(Semaphore::new(0));
    let keep_busy = |session: zklb_client::Session, stop: Arc<Semaphore>| async move {
        while !stop.is_closed() {
            let calls = (0..20).map(async |number| {
                assert_eq!(session.call(vec![number]).await.unwrap(), [number][..])
            });
            join_all(calls).await;
        }
    };
    let session = client.connect().await.unwrap();
    let busy = tokio::spawn(keep_busy(session.clone(), stop.clone()));
    for flags in ["--concurrency 8", "--concurrency 64", ""] {
        let mut old = std::mem::replace(&mut server, cluster.server(flags).await);
        eventually("the client to know both", async || client.sessions_by_server().len() == 2)
            .await;
        old.signal(Signal::TERM);
        assert!(old.exit().await.success());
        eventually_eq("the session's server", Some(server.address()), async || session.server())
            .await;
    }
    stop.close();
    busy.await.unwrap();
}
