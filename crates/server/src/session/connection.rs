//! One open session: requests in, replies and pushes out, and heartbeats throughout.

mod stop;

use std::future::{poll_fn, ready};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::{Instant, timeout};
use tokio_util::sync::WaitForCancellationFutureOwned;
use tracing::debug;
use zklb_log::warn;
use zklb_wire::{CUT_OFF, Farewell, Frame, Link, LinkError, Reason, Status};
use zklb_zk::sys::Transport;

use super::account::{ALLOWANCE, Account, SMALL_FRAME};
use super::handler::{Failure, Handler, Rejection, Request};
use super::inbox::Inbox;
use super::log_entry::LogEntry;
use super::{Session, SessionGuard};
use crate::admission::accept::Incoming;
use crate::admission::handshake::{Admission, VerifiedHello, shake_hands};
use crate::metrics::Event;
use crate::state::State;
use crate::state::counter::Counted;
use crate::state::offer::Progress;
use crate::state::request_limit::Running;
use crate::state::table::TableEntry;

/// Replies that are ready at once are written together, but none waits longer than this.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(1);
/// How long a client has to hang up after the goodbye.
const LINGER: Duration = Duration::from_secs(5);

/// The whole life of one connection.
pub(crate) async fn run<H: Handler>(
    incoming: Incoming,
    state: Arc<State>,
    new_handler: Arc<impl Fn(Session) -> H>,
) {
    let max_payload = state.config.max_frame;
    let open = move |hello: VerifiedHello<'_>| {
        // Its client has found another server meanwhile.
        if hello.is_abandoned {
            return ready(Err(Reason::Other.into()));
        }
        let (session, guard) = Session::new(hello, max_payload);
        let handler = catch_unwind(AssertUnwindSafe(|| new_handler(session)));
        ready(handler.map(|handler| (handler, guard)).map_err(|_| Reason::Other.into()))
    };
    // Boxed, so that an idle session carries neither the handshake's state nor that of a term.
    let opening = async {
        let started = incoming.arrival.at;
        let (mut link, Admission { counted, term, at_home }, (handler, session)) =
            shake_hands(incoming, &state, open).await?;
        link.pause_frames_over(SMALL_FRAME);
        let connection = Connection {
            link,
            inbox: Inbox::default(),
            account: Account::new(state.memory.clone()),
            handling: 0,
            has_small_replies: false,
            counted: (state.table.insert(session.0.clone(), at_home), counted),
            log: LogEntry::new(state.clone(), session.0.clone(), started),
            session,
            // Polling a token takes its lock, so each session has a token of its own.
            stopping: Box::pin(state.stopping.child_token().cancelled_owned()),
            goodbye: None,
            exchanged_at: Instant::now(),
        };
        Some((Box::new(connection), handler, term))
    };
    let Some((connection, handler, term)) = Box::pin(opening).await else { return };
    match term {
        None => connection.serve(handler, &state).await,
        Some(term) => Box::pin(term.confine(connection.serve(handler, &state))).await,
    }
}

struct Connection {
    link: Link<Transport>,
    inbox: Inbox,
    account: Account,
    /// The size of the request that the handler has.
    handling: usize,
    /// Whether there has been a reply, and the last was small.
    has_small_replies: bool,
    /// Dropped before `session`, so that a session which is seen to be closed no longer counts.
    counted: (TableEntry, Counted),
    log: LogEntry,
    session: SessionGuard,
    stopping: Pin<Box<WaitForCancellationFutureOwned>>,
    /// Once set, nothing more is read, and this is said when the inbox is empty or time is running out.
    goodbye: Option<(Farewell, String)>,
    exchanged_at: Instant,
}

impl Connection {
    async fn serve(mut self: Box<Self>, mut handler: impl Handler, state: &State) {
        loop {
            let request = match poll_fn(|cx| self.poll_request(cx, state)).await {
                Ok(Some(request)) => request,
                Ok(None) => break,
                Err(error) => return self.lost(&error),
            };
            let Some(_running) = self.begin(&request, state) else { continue };
            self.handling = request.payload.len();
            let (id, began) = (request.id, state.metrics.is_enabled().then(Instant::now));
            let mut work =
                pin!(AssertUnwindSafe(async { handler.handle(request).await }).catch_unwind());
            let mut cut_off = None;
            let outcome = poll_fn(|cx| {
                if let Poll::Ready(outcome) = work.as_mut().poll(cx) {
                    return Poll::Ready(Ok(outcome));
                }
                self.exchange(cx)?;
                ready!(self.poll_cut_off(cx, &mut cut_off, state));
                Poll::Ready(Ok(Ok(Err(CUT_OFF.into()))))
            });
            let status = match outcome.await {
                Ok(Ok(result)) => self.reply(id, result),
                Ok(Err(_panic)) => self.reply_to_panic(id),
                Err(error) => {
                    // The session stops counting now, but its work is not cut off half done.
                    self.lost(&error);
                    let _ = Box::pin(timeout(state.settings().drain_timeout, work)).await;
                    return;
                }
            };
            state.metrics.record(Event::Answered(status, began.map(|began| began.elapsed())));
        }
        drop(handler);
        Box::pin(self.say_goodbye()).await;
    }

    /// Counts a request in or, if it is not to run, answers it.
    fn begin<'a>(&mut self, request: &Request, state: &'a State) -> Option<Running<'a>> {
        let status = if request.deadline.is_some_and(|at| at <= Instant::now().into_std()) {
            Status::Expired
        } else if let running @ Some(_) = state.request_limit.begin() {
            return running;
        } else {
            Status::Overloaded
        };
        self.link.queue(Frame::Reply { id: request.id, status, payload: Bytes::new() });
        state.metrics.record(Event::Answered(status, None));
        None
    }

    /// The next request, or `None` when it is time to say goodbye.
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        state: &State,
    ) -> Poll<Result<Option<Request>, LinkError>> {
        let batching = !self.inbox.is_empty() && self.exchanged_at.elapsed() < MAX_BATCH_DELAY;
        if !batching || self.link.is_congested() {
            self.exchange(cx)?;
        }
        if self.is_too_late_to_begin(state) {
            return Poll::Ready(Ok(None));
        }
        if self.link.is_congested() || self.inbox.is_empty() && self.goodbye.is_none() {
            return Poll::Pending;
        }
        // Any reply may be large. But a request that holds memory itself can free it only by running.
        if !self.inbox.is_empty()
            && self.inbox.bytes() <= ALLOWANCE
            && self.account.poll_room(cx, self.has_small_replies).is_pending()
        {
            // What has been batched must not wait too.
            self.exchange(cx)?;
            return Poll::Pending;
        }
        Poll::Ready(Ok(self.inbox.pop()))
    }

    /// Moves whatever can move in either direction, and has the task woken when more can.
    fn exchange(&mut self, cx: &mut Context<'_>) -> Result<(), LinkError> {
        self.exchanged_at = Instant::now();
        if self.goodbye.is_none() && self.stopping.as_mut().poll(cx).is_ready() {
            self.goodbye = Some((Farewell::Draining, "the server is stopping".into()));
        }
        while let Poll::Ready(frame) = self.poll_frame(cx) {
            let violation = |message| Some((Farewell::Violation, message));
            match frame {
                Ok(Frame::Request { id, timeout, payload }) => {
                    self.log.received(&payload);
                    let deadline = timeout.map(|timeout| (Instant::now() + timeout).into_std());
                    self.inbox.push(Request { id, deadline, payload });
                }
                Ok(Frame::Leave) => self.goodbye = Some((Farewell::Moved, String::new())),
                Ok(Frame::Stay { bound }) => self.session.declined(bound),
                Ok(_) => self.goodbye = violation("a frame came out of place".into()),
                Err(LinkError::Frame(error)) => self.goodbye = violation(error.to_string()),
                Err(error) => return Err(error),
            }
        }
        self.session.wake_on_post(cx);
        loop {
            let was_congested = self.link.is_congested();
            if !was_congested {
                self.queue_outbox();
            }
            self.link.upkeep(cx, self.is_listening() && self.link.paused_frame().is_none())?;
            if !was_congested || self.link.is_congested() {
                break;
            }
        }
        self.settle_account();
        self.log.report();
        let awaits_client =
            self.link.unwritten() > 0 || self.link.unfinished() > 0 && self.is_listening();
        let moved = self.link.written() + self.link.read();
        self.account.check_progress(cx, awaits_client, moved).inspect_err(|_| {
            warn!("ending session {}, which holds buffers that others wait for", self.session.0.id);
        })
    }

    /// The next frame, if the session has room for it. A large one must first be reserved.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, LinkError>> {
        if !self.is_listening() {
            self.account.stop_reserving();
            return Poll::Pending;
        }
        loop {
            let frame = self.link.poll_recv(cx);
            let (Poll::Pending, Some(size)) = (&frame, self.link.paused_frame()) else {
                return frame;
            };
            ready!(self.account.poll_reserve(cx, size));
            self.link.resume_frame();
        }
    }

    /// While memory is short a session reads nothing ahead, except for the rest of a frame that it has reserved.
    fn is_listening(&self) -> bool {
        let reads_ahead = !self.inbox.is_empty() && self.link.unfinished() == 0;
        self.goodbye.is_none() && self.inbox.has_room() && !(reads_ahead && self.account.is_short())
    }

    fn settle_account(&mut self) {
        let pushes = match self.link.is_congested() {
            true => self.session.backlog(self.account.is_short()),
            false => 0,
        };
        let requests = self.link.unfinished() + self.inbox.bytes() + self.handling;
        self.account.hold(requests + self.link.unwritten() + pushes);
    }

    fn queue_outbox(&mut self) {
        for frame in self.session.take() {
            self.queue(frame);
        }
    }

    fn queue(&mut self, frame: Frame) {
        self.log.queued(&frame);
        self.link.queue(frame);
    }

    fn reply(&mut self, id: u64, result: Result<Bytes, Failure>) -> Status {
        let limit = self.session.0.max_payload;
        let failed = |status, mut message: String| {
            message.truncate(message.floor_char_boundary(limit));
            (status, message.into())
        };
        let (status, payload) = match result {
            Ok(reply) if reply.len() <= limit => (Status::Ok, reply),
            Ok(reply) => {
                let size = reply.len();
                failed(
                    Status::Failed,
                    format!("a reply of {size} bytes is over the limit of {limit}"),
                )
            }
            Err(failure) => match failure.downcast_ref() {
                Some(Rejection::Overloaded) => (Status::Overloaded, Bytes::new()),
                Some(Rejection::BadRequest(message)) => failed(Status::BadRequest, message.clone()),
                None => failed(Status::Failed, failure.to_string()),
            },
        };
        (self.handling, self.has_small_replies) = (0, payload.len() <= SMALL_FRAME);
        self.queue_outbox();
        self.queue(Frame::Reply { id, status, payload });
        status
    }

    /// The handler's state cannot be trusted any more, so the requests behind this one do not run.
    fn reply_to_panic(&mut self, id: u64) -> Status {
        warn!("the handler of session {} panicked; closing that session", self.session.0.id);
        self.link.queue(Frame::Reply { id, status: Status::Panicked, payload: Bytes::new() });
        self.inbox = Inbox::default();
        self.goodbye = Some((Farewell::Other, "the handler panicked".into()));
        Status::Panicked
    }

    fn lost(mut self: Box<Self>, error: &LinkError) {
        self.log.lost(error);
        debug!("session {} ended: {error}", self.session.0.id);
    }

    async fn say_goodbye(self: Box<Self>) {
        let Self { mut link, counted, mut log, session, goodbye, account: _account, .. } = *self;
        drop(counted);
        let has_moved = matches!(goodbye, Some((Farewell::Moved, _)));
        session.close(if has_moved { Progress::Moved } else { Progress::Closed });
        for frame in session.take() {
            log.queued(&frame);
            link.queue(frame);
        }
        let Some((farewell, message)) = goodbye else { return };
        log.dismissed(farewell);
        drop(log);
        if link.send(Frame::Goodbye { farewell, message }).await.is_ok() {
            let _ = timeout(LINGER, link.linger()).await;
        }
    }
}
