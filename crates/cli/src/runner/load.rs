//! Many sessions, each sending at a steady rate whether or not its replies keep up.
//!
//! The sessions' tasks share the main thread, so their statistics need no lock.

use std::cell::RefCell;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at, timeout};
use tokio_util::sync::CancellationToken;
use zklb_client::{Bytes, CallError, Client, ConnectError, Event, Events, Loss, Session};
use zklb_log::warn;

use super::options::{Answer, RequestOptions};
use super::progress::Progress;
use super::summary::{Stats, Summary};
use crate::process::terminal::print_line;

const PAYLOAD: Bytes = Bytes::from_static(&[b'.'; 64]);
/// How long outstanding replies get to arrive at the end. The rest count as failed.
const GRACE: Duration = Duration::from_secs(5);

pub(crate) struct Plan {
    pub(crate) sessions: u32,
    pub(crate) rate: f64,
    pub(crate) options: RequestOptions,
}

struct Run {
    client: Client,
    plan: Plan,
    stats: RefCell<Stats>,
    stopping: CancellationToken,
}

/// Runs `plan` and shows its progress, until `stop` completes.
pub(crate) async fn run(
    client: &Client,
    plan: Plan,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<Summary> {
    let stats = RefCell::new(Stats::new(plan.options.fallback.is_some())?);
    let run =
        Rc::new(Run { client: client.clone(), plan, stats, stopping: CancellationToken::new() });
    let mut sessions = JoinSet::new();
    for number in 1..=run.plan.sessions {
        sessions.spawn_local(run.clone().hold(number));
    }
    let mut progress = Progress::new(client, run.plan.sessions)?;
    tokio::select! {
        () = stop => progress.finish()?,
        Some(error) = first_failure(&mut sessions) => return Err(error.into()),
        Err(error) = progress.follow(&run.stats) => return Err(error.into()),
    }
    run.stopping.cancel();
    let _ = timeout(GRACE, sessions.join_all()).await;
    Ok(run.stats.borrow().summary())
}

async fn first_failure(sessions: &mut JoinSet<Result<(), ConnectError>>) -> Option<ConnectError> {
    loop {
        if let Ok(Err(error)) = sessions.join_next().await? {
            return Some(error);
        }
    }
}

impl Run {
    /// Opens one session and sends on it until the run ends. It fails only for a mistake in the flags, which would fail
    /// every session.
    async fn hold(self: Rc<Self>, number: u32) -> Result<(), ConnectError> {
        let stopping = self.stopping.child_token();
        let connect = async {
            let client = match &self.plan.options.key {
                Some(key) => self.client.with_key(key),
                None => self.client.with_key_hint(number.to_string()),
            };
            loop {
                match client.connect_with_events().await {
                    Ok(connected) => return Ok(Some(connected)),
                    Err(error @ ConnectError::KeyWithoutHashing) => return Err(error),
                    Err(denied @ ConnectError::Denied(_)) => {
                        warn!("{denied}");
                        return Ok(None);
                    }
                    // The client logs why it is still trying.
                    Err(_) => {}
                }
            }
        };
        let connected = stopping.run_until_cancelled(connect).await.transpose()?;
        let Some((session, events)) = connected.flatten() else { return Ok(()) };
        self.stats.borrow_mut().opened += 1;
        tokio::select! {
            biased;
            () = self.report(number, events) => warn!("session {number} is over: {}", session.closed().await),
            () = self.send(&session, &stopping) => {}
        }
        Ok(())
    }

    async fn send(&self, session: &Session, stopping: &CancellationToken) {
        let options = &self.plan.options;
        let mut requests = std::pin::pin!(
            (self.ticks())
                .then(|()| async { (Instant::now(), session.send(options.request(PAYLOAD)).await) })
                .take_until(stopping.cancelled())
        );
        let mut replies = FuturesOrdered::new();
        loop {
            tokio::select! {
                Some((sent_at, reply)) = requests.next() => {
                    self.stats.borrow_mut().sent += 1;
                    replies.push_back(async move { (options.answer(reply).await, sent_at.elapsed()) });
                }
                Some((outcome, latency)) = replies.next() => self.count(outcome, latency),
                else => return,
            }
        }
    }

    /// Starts at a random point of the period, so that sessions do not send in step.
    fn ticks(&self) -> impl futures_util::Stream<Item = ()> {
        let period = Duration::try_from_secs_f64(self.plan.rate.recip()).ok();
        let timer = period
            .map(|period| interval_at(Instant::now() + period.mul_f64(fastrand::f64()), period));
        futures_util::stream::unfold(timer, |mut timer| async {
            match &mut timer {
                Some(timer) => timer.tick().await,
                None => pending().await,
            };
            Some(((), timer))
        })
    }

    fn count(&self, outcome: Result<Answer, CallError>, latency: Duration) {
        let mut stats = self.stats.borrow_mut();
        let error = match outcome {
            Ok(Answer::Reply(_)) => return stats.answered(latency),
            Ok(Answer::Fallback(_, cause)) => {
                *stats.fallbacks.get_or_insert(0) += 1;
                cause
            }
            Err(error) => error,
        };
        if stats.failed(&error) {
            warn!("{error} (others like it are only counted)");
        }
    }

    async fn report(&self, number: u32, mut events: Events) {
        while let Some(event) = events.recv().await {
            let mut stats = self.stats.borrow_mut();
            let line = match event {
                Event::Moved { from, to, .. } => {
                    stats.moves += 1;
                    format!("move: session {number} from {from} to {to}")
                }
                Event::Resumed { from, to, cause, after, .. } => {
                    let kind = if cause == Loss::Drained {
                        stats.moves += 1;
                        "move"
                    } else {
                        stats.failed_over(after);
                        "failover"
                    };
                    format!("{kind}: session {number} from {from} to {to} in {after:.1?} ({cause})")
                }
                _ => continue,
            };
            // If stdout is gone, the progress display finds out and ends the run.
            let _ = print_line(line);
        }
    }
}
