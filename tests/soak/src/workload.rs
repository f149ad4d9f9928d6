//! What the framed clients and servers do during a run.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::Context;
use futures_util::future::try_join_all;
use tokio::time::sleep;
use zklb_client::{Address, Client, Event as SessionEvent, Events, Loss, Request, Session};
use zklb_server::Handler;

use crate::history::{Event, Outcome, Recorder, RequestId, now};
use crate::members::Member;

const BETWEEN_SHORT_SESSIONS: Duration = Duration::from_millis(500);
/// The mean time of a request. It is long enough for faults and moves to find requests under way.
const WORK: Duration = Duration::from_millis(25);
/// The time of a slow request. It is longer than a move waits in a concurrent session, so that drains leave stragglers.
const SLOW_WORK: Duration = Duration::from_millis(900);
/// The key of the metadata that marks a request as slow.
const SLOW: &str = "slow";
/// How many requests of a session run at once. It is low enough for calls to wait at their client.
pub const CONCURRENCY: usize = 3;

/// A handler that echoes, and records each request that it runs. Only a concurrent `server` is ever slow.
pub fn echo(server: Member, history: Recorder, term: Option<u64>) -> impl Handler + Clone {
    move |request: zklb_server::Request| {
        let history = history.clone();
        async move {
            history
                .record(Event::Ran { request: serde_json::from_slice(request.payload())?, term })?;
            let is_slow = server.is_concurrent() && request.metadata(SLOW).is_some();
            let work = if is_slow { SLOW_WORK } else { WORK.mul_f64(0.5 + fastrand::f64()) };
            request.unless_cancelled(sleep(work)).await?;
            Ok(request.into_payload())
        }
    }
}

/// Keeps `sessions` sessions busy until `stop`. Beside them it opens one short session after another.
pub async fn hold_sessions(
    client: Client,
    sessions: usize,
    server_at: &dyn Fn(&Address) -> Option<Member>,
    history: &Recorder,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let load = &Load { server_at, history, client, over: false.into() };
    let keep_opening = |bursts, pause| async move {
        while !load.is_over() {
            load.session(bursts).await?;
            sleep(pause).await;
        }
        anyhow::Ok(())
    };
    let lasting = (0..sessions).map(|_| keep_opening(usize::MAX, Duration::ZERO));
    let end = async {
        stop.await;
        load.over.store(true, Ordering::Relaxed);
        Ok(())
    };
    tokio::try_join!(try_join_all(lasting), keep_opening(1, BETWEEN_SHORT_SESSIONS), end)?;
    load.client.close().await;
    Ok(())
}

struct Load<'a> {
    server_at: &'a dyn Fn(&Address) -> Option<Member>,
    history: &'a Recorder,
    client: Client,
    over: AtomicBool,
}

impl Load<'_> {
    fn is_over(&self) -> bool {
        self.over.load(Ordering::Relaxed)
    }

    async fn goes_on_after(&self, pause: Duration) -> bool {
        sleep(pause).await;
        !self.is_over()
    }

    async fn session(&self, bursts: usize) -> anyhow::Result<()> {
        let id = fastrand::u64(..1 << 48);
        let began = now();
        let client = if fastrand::bool() {
            self.client.with_cleartext_credentials(|| "token")
        } else {
            self.client.clone()
        };
        let (session, events) = match client.connect_with_events().await {
            Ok(opened) => opened,
            Err(error) => return Ok(self.history.record(Event::Unopened(error.to_string()))?),
        };
        self.history.record(Event::Opened { session: id, waited: now() - began })?;
        tokio::try_join!(self.work(id, session, bursts), self.follow(id, events))?;
        Ok(())
    }

    /// Sends bursts of one to three pipelined requests, and now and then a slow one beside them.
    async fn work(&self, id: u64, session: Session, bursts: usize) -> anyhow::Result<()> {
        let sent = AtomicU64::new(0);
        let call = |is_slow| {
            self.call(&session, RequestId(id, sent.fetch_add(1, Ordering::Relaxed)), is_slow)
        };
        let quick = async {
            for burst in (0..bursts).take_while(|_| !self.is_over()) {
                if burst > 0 {
                    sleep(Duration::from_millis(fastrand::u64(100..400))).await;
                }
                try_join_all((0..fastrand::usize(1..=3)).map(|_| call(false))).await?;
            }
            anyhow::Ok(())
        };
        let slow = async {
            let is_lasting = bursts > 1;
            while is_lasting && self.goes_on_after(SLOW_WORK.mul_f64(fastrand::f64() * 4.0)).await {
                call(true).await?;
            }
            Ok(())
        };
        tokio::try_join!(quick, slow)?;
        session.close().await;
        Ok(())
    }

    async fn call(
        &self,
        session: &Session,
        request: RequestId,
        is_slow: bool,
    ) -> anyhow::Result<()> {
        let payload = serde_json::to_vec(&request)?;
        let idempotent = fastrand::bool();
        self.history.record(Event::Sent { request, idempotent })?;
        let make = if idempotent { Request::idempotent } else { Request::new };
        let sent =
            if is_slow { make(payload.clone()).metadata(SLOW, "") } else { make(payload.clone()) };
        let outcome = match session.call(sent).await {
            Ok(reply) if reply == payload => Outcome::Answered,
            Ok(_) => Outcome::Garbled,
            Err(error) if error.may_have_run() => Outcome::MayHaveRun(error.to_string()),
            Err(error) => Outcome::DidNotRun(error.to_string()),
        };
        Ok(self.history.record(Event::Ended { request, outcome })?)
    }

    async fn follow(&self, session: u64, mut events: Events) -> anyhow::Result<()> {
        while let Some(event) = events.recv().await {
            self.history.record(match event {
                SessionEvent::Moved { .. } | SessionEvent::Lost { cause: Loss::Drained, .. } => {
                    Event::Moved { session }
                }
                SessionEvent::Lost { server, cause, .. } => {
                    let server = next_server(&cause).unwrap_or(server);
                    let server =
                        (self.server_at)(&server).context("a server that nobody started")?;
                    Event::Lost { session, server, cause: cause.to_string() }
                }
                _ => continue,
            })?;
        }
        Ok(())
    }
}

/// The server that failed a session in the middle of a move. The event names the one that had let it go.
fn next_server(cause: &Loss) -> Option<Address> {
    let Loss::Broken(text) = cause else { return None };
    text.strip_prefix("a move failed")?.split(": ").find_map(|part| part.parse().ok())
}
