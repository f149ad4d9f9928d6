//! One open session: requests in, replies and pushes out, and heartbeats throughout.

use std::future::{poll_fn, ready};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tracing::debug;
use zklb_log::warn;
use zklb_tls::Transport;
use zklb_wire::{Farewell, Frame, Link, LinkError, Reason, Status};

use crate::accept::Caller;
use crate::handler::{Failure, Handler, Rejection, Request};
use crate::handshake::{Admitted, shake_hands};
use crate::inbox::Inbox;
use crate::mail::Progress;
use crate::roll::Enrolled;
use crate::session::{Mailbox, Session};
use crate::shared::Shared;
use crate::tally::Counted;
use crate::workload::Running;

/// Replies that are ready at once are written together, but none waits longer than this.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(1);
/// How long a client has to hang up after the goodbye.
const LINGER: Duration = Duration::from_secs(5);

/// The whole life of one connection.
pub(crate) async fn run<H: Handler>(
    caller: Caller,
    shared: Arc<Shared>,
    new_handler: Arc<impl Fn(Session) -> H>,
) {
    let open = move |session, _| {
        let handler = catch_unwind(AssertUnwindSafe(|| new_handler(session)));
        ready(handler.map_err(|_| Reason::Other.into()))
    };
    // Boxed, so that an idle session carries neither the handshake's state nor that of a term.
    let opening = async {
        let (admitted, handler, term) = shake_hands(caller, &shared, open).await?;
        Some((Connection::new(admitted, &shared.stopping), handler, term))
    };
    let Some((connection, handler, term)) = Box::pin(opening).await else { return };
    match term {
        None => connection.serve(handler, &shared).await,
        Some(term) => Box::pin(term.confine(connection.serve(handler, &shared))).await,
    }
}

struct Connection {
    link: Link<Transport>,
    inbox: Inbox,
    /// Dropped before the mailbox, so that a session which is seen to be closed no longer counts.
    place: (Enrolled, Counted),
    mailbox: Mailbox,
    stopping: Pin<Box<WaitForCancellationFutureOwned>>,
    /// Once set, nothing more is read, and this is said when the inbox is empty.
    goodbye: Option<(Farewell, String)>,
    pumped_at: Instant,
}

impl Connection {
    fn new(Admitted { link, place, mailbox }: Admitted, stopping: &CancellationToken) -> Box<Self> {
        // Polling a token takes its lock, so each session has a token of its own.
        let stopping = Box::pin(stopping.child_token().cancelled_owned());
        let (inbox, pumped_at) = (Inbox::default(), Instant::now());
        Box::new(Self { link, inbox, place, mailbox, stopping, goodbye: None, pumped_at })
    }

    async fn serve(mut self: Box<Self>, mut handler: impl Handler, shared: &Shared) {
        loop {
            let request = match poll_fn(|cx| self.poll_request(cx)).await {
                Ok(Some(request)) => request,
                Ok(None) => break,
                Err(error) => return self.lost(&error),
            };
            let Some(_running) = self.begin(&request, shared) else { continue };
            let (id, timing) = (request.id, shared.meters.get().map(|m| (m, Instant::now())));
            let mut work =
                pin!(AssertUnwindSafe(async { handler.handle(request).await }).catch_unwind());
            let outcome = poll_fn(|cx| match work.as_mut().poll(cx) {
                Poll::Pending => {
                    self.pump(cx).map_or_else(|e| Poll::Ready(Err(e)), |()| Poll::Pending)
                }
                ready => ready.map(Ok),
            });
            let status = match outcome.await {
                Ok(Ok(result)) => self.reply(id, result),
                Ok(Err(_panic)) => self.reply_to_panic(id),
                Err(error) => {
                    // The session stops counting now, but its work is not cut off half done.
                    self.lost(&error);
                    let _ = Box::pin(timeout(shared.tuning().drain_timeout, work)).await;
                    return;
                }
            };
            if let Some((meters, began)) = timing {
                meters.handled(status, began.elapsed());
            }
        }
        drop(handler);
        Box::pin(self.say_goodbye()).await;
    }

    /// Answers for a request that is not to run.
    fn begin<'a>(&mut self, request: &Request, shared: &'a Shared) -> Option<Running<'a>> {
        let status = if request.deadline.is_some_and(|at| at <= Instant::now().into_std()) {
            Status::Expired
        } else if let running @ Some(_) = shared.workload.begin() {
            return running;
        } else {
            Status::Overloaded
        };
        self.link.queue(Frame::Reply { id: request.id, status, payload: Bytes::new() });
        shared.meters.get().inspect(|meters| meters.ended(status));
        None
    }

    /// The next request, or `None` when it is time to say goodbye.
    fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Request>, LinkError>> {
        let batching = !self.inbox.is_empty() && self.pumped_at.elapsed() < MAX_BATCH_DELAY;
        if !batching || self.link.is_congested() {
            self.pump(cx)?;
        }
        if self.link.is_congested() || self.inbox.is_empty() && self.goodbye.is_none() {
            return Poll::Pending;
        }
        Poll::Ready(Ok(self.inbox.pop()))
    }

    /// Moves whatever can move in either direction, and has the task woken when more can.
    fn pump(&mut self, cx: &mut Context<'_>) -> Result<(), LinkError> {
        self.pumped_at = Instant::now();
        if self.goodbye.is_none() && self.stopping.as_mut().poll(cx).is_ready() {
            self.goodbye = Some((Farewell::Draining, "the server is stopping".into()));
        }
        while self.is_listening()
            && let Poll::Ready(frame) = self.link.poll_recv(cx)
        {
            let violation = |message| Some((Farewell::Violation, message));
            match frame {
                Ok(Frame::Request { id, timeout, payload }) => {
                    let deadline = timeout.map(|timeout| (Instant::now() + timeout).into_std());
                    self.inbox.push(Request { id, deadline, payload });
                }
                Ok(Frame::Leave) => self.goodbye = Some((Farewell::Moved, String::new())),
                Ok(Frame::Stay { bound }) => self.mailbox.declined(bound),
                Ok(_) => self.goodbye = violation("a frame came out of place".into()),
                Err(LinkError::Frame(error)) => self.goodbye = violation(error.to_string()),
                Err(error) => return Err(error),
            }
        }
        self.mailbox.wake_on_post(cx);
        loop {
            let was_congested = self.link.is_congested();
            if !was_congested {
                self.queue_mail();
            }
            self.link.upkeep(cx, self.is_listening())?;
            if !was_congested || self.link.is_congested() {
                return Ok(());
            }
        }
    }

    fn is_listening(&self) -> bool {
        self.goodbye.is_none() && self.inbox.has_room()
    }

    fn queue_mail(&mut self) {
        for frame in self.mailbox.take() {
            self.link.queue(frame);
        }
    }

    fn reply(&mut self, id: u64, result: Result<Bytes, Failure>) -> Status {
        let limit = self.mailbox.max_payload();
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
        self.queue_mail();
        self.link.queue(Frame::Reply { id, status, payload });
        status
    }

    /// The handler's state cannot be trusted any more, so the requests behind this one do not run.
    fn reply_to_panic(&mut self, id: u64) -> Status {
        warn!("the handler of session {} panicked; closing that session", self.mailbox.session());
        self.link.queue(Frame::Reply { id, status: Status::Panicked, payload: Bytes::new() });
        self.inbox = Inbox::default();
        self.goodbye = Some((Farewell::Other, "the handler panicked".into()));
        Status::Panicked
    }

    fn lost(self: Box<Self>, error: &LinkError) {
        debug!("session {} ended: {error}", self.mailbox.session());
    }

    async fn say_goodbye(self: Box<Self>) {
        let Self { mut link, place, mailbox, goodbye, .. } = *self;
        drop(place);
        let has_moved = matches!(goodbye, Some((Farewell::Moved, _)));
        mailbox.close(if has_moved { Progress::Moved } else { Progress::Closed });
        for frame in mailbox.take() {
            link.queue(frame);
        }
        if let Some((farewell, message)) = goodbye
            && link.send(Frame::Goodbye { farewell, message }).await.is_ok()
        {
            let _ = timeout(LINGER, link.linger()).await;
        }
    }
}
