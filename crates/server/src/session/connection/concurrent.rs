//! Serves a session's requests concurrently. The server names the requests that are still running just before its
//! goodbye, and their replies follow it. So no slow request keeps its session from going on elsewhere.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep, timeout};
use tracing::Span;
use zklb_wire::{GoodbyeReason, LinkError};

use super::Connection;
use super::goodbye::before_drain_timeout;
use super::replies::{InFlight, Outcome, handle};
use crate::session::handler::{Concurrency, Handler};
use crate::session::request::Request;
use crate::state::State;

/// How long a stopping server holds its goodbye back for running requests. They can leave no state after the goodbye.
const GRACE: Duration = Duration::from_millis(500);

/// The requests that handlers have.
type Work<Task> = FuturesUnordered<Task>;

/// Ends when the running requests of a lost connection are to be dropped, which is after the drain timeout.
///
/// A client that has moved hangs up once it awaits none of its stragglers. Those are kept for as long as an operator's
/// drain lasts, because they would have run to their end without the move.
async fn out_of_time(state: &State, has_moved: bool) {
    sleep(state.settings().drain_timeout).await;
    if has_moved {
        let _ = state.directives().wait_for(|now| now.drain.is_none()).await;
    }
}

impl Connection {
    pub(in crate::session) async fn serve_concurrently<H: Handler>(
        mut self: Box<Self>,
        handler: H,
        Concurrency { limit, fork }: Concurrency<H>,
        state: &State,
    ) {
        let start = move |in_flight, request, span| {
            let mut handler = fork(&handler);
            async move { (in_flight, handle(&mut handler, request, span).await) }
        };
        let mut work = Work::new();
        let serve = async {
            self.take_requests(&mut work, limit.get().into(), start, state).await?;
            self.say_goodbye(state);
            self.finish_stragglers(&mut work, state).await
        };
        match serve.await {
            Ok(()) => {
                drop(work);
                self.hang_up().await;
            }
            Err(error) => {
                let has_moved = self.goodbye_reason() == Some(GoodbyeReason::Moved);
                let _straggler = self.lost(&error, state);
                tokio::select! {
                    _ = work.count() => {}
                    () = out_of_time(state, has_moved) => {}
                }
            }
        }
    }

    /// Runs up to `limit` requests at once, until it is time to say goodbye. `start` owns the session's handler, which
    /// is so dropped before the goodbye.
    async fn take_requests<'a, Task: Future<Output = (InFlight<'a>, Outcome)>>(
        &mut self,
        work: &mut Work<Task>,
        limit: usize,
        mut start: impl FnMut(InFlight<'a>, Request, Span) -> Task,
        state: &'a State,
    ) -> Result<(), LinkError> {
        let take = |cx: &mut Context<'_>| loop {
            self.finish_ready(work, cx, state);
            if work.len() >= limit {
                self.exchange(cx)?;
            }
            if self.goodbye.is_some() {
                return Poll::Ready(Ok::<_, LinkError>(()));
            } else if work.len() >= limit {
                return Poll::Pending;
            }
            if let Some(request) = ready!(self.poll_request(cx, state))?
                && let Some(in_flight) = self.begin(&request, state)
            {
                let span = self.span(&request);
                work.push(start(in_flight, request, span));
            }
        };
        poll_fn(take).await?;
        if self.goodbye_reason() == Some(GoodbyeReason::Draining) {
            let left = before_drain_timeout(state, Duration::ZERO) - Instant::now();
            self.finish_within(GRACE.min(left), work, state).await?;
        }
        Ok(())
    }

    async fn finish_stragglers<'a>(
        &mut self,
        work: &mut Work<impl Future<Output = (InFlight<'a>, Outcome)>>,
        state: &State,
    ) -> Result<(), LinkError> {
        let limit = match self.goodbye_reason() {
            // After a move the requests may take any time. In a stop, the drain timeout aborts the whole task.
            Some(GoodbyeReason::Moved | GoodbyeReason::Draining) => Duration::MAX,
            _ => state.settings().drain_timeout,
        };
        self.finish_within(limit, work, state).await
    }

    /// Waits until every running request has been answered, for `limit` at most.
    async fn finish_within<'a>(
        &mut self,
        limit: Duration,
        work: &mut Work<impl Future<Output = (InFlight<'a>, Outcome)>>,
        state: &State,
    ) -> Result<(), LinkError> {
        let all_done = poll_fn(|cx| {
            self.finish_ready(work, cx, state);
            if work.is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.exchange(cx)?;
            Poll::Pending
        });
        timeout(limit, all_done).await.unwrap_or(Ok(()))
    }

    /// Answers the requests that are done, and has the task woken when another is.
    fn finish_ready<'a>(
        &mut self,
        work: &mut Work<impl Future<Output = (InFlight<'a>, Outcome)>>,
        cx: &mut Context<'_>,
        state: &State,
    ) {
        while let Poll::Ready(Some((in_flight, outcome))) = work.poll_next_unpin(cx) {
            self.finish(in_flight, outcome, state);
        }
    }
}
