//! One open session: requests in, replies and pushes out, and heartbeats throughout.

mod concurrent;
mod goodbye;
mod ordered;
mod replies;
mod streams;

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use zklb_log::warn;
use zklb_net::sys::Transport;
use zklb_protocols::Requests;
use zklb_wire::{Frame, GoodbyeReason, Link, LinkError};

use self::streams::Streams;
use super::SessionGuard;
use super::account::{MemoryAccount, SMALL_FRAME, UNCHARGED};
use super::gate::Pass;
use super::inbox::Inbox;
use super::log_entry::LogEntry;
use super::request::Request;
use crate::state::State;
use crate::state::counter::Counted;
use crate::state::table::TableEntry;

/// Replies that are ready at once are written together, but none waits longer than this.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(1);

pub(super) struct Connection {
    link: Link<Transport>,
    inbox: Inbox,
    account: MemoryAccount,
    /// The ids of the requests that handlers have.
    running: Vec<u64>,
    /// The total size of the running requests.
    running_bytes: usize,
    /// In a session with a key, the pass for the next request. It is kept only until the next exchange, so never while
    /// the task waits.
    pass: Option<Pass>,
    streams: Streams,
    /// Whether the client has ever cancelled a request. Until it has, no reply takes the lock on cancellations.
    has_cancelled: bool,
    /// Whether the last reply was small, which predicts that the next will be. It is false before the first.
    has_small_replies: bool,
    /// The session's place in the server's table and count, or `None` once the goodbye is queued. It is dropped before
    /// `session`, so that a session which is seen to have left no longer counts.
    counted: Option<(Option<TableEntry>, Counted)>,
    /// Set if requests were still running at the goodbye, so that a drain can wait for them.
    straggler: Option<Counted>,
    log: LogEntry,
    /// The requests that have been timed, and have yet to be counted as the session's work.
    answered: Requests,
    session: SessionGuard,
    stopping: Pin<Box<WaitForCancellationFutureOwned>>,
    /// The goodbye that is due. Once it is set, no more requests are read.
    goodbye: Option<(GoodbyeReason, String)>,
    exchanged_at: Instant,
    /// The clock as it has just been read. The end of one pipelined request and the start of the next share a reading.
    clock: Option<Instant>,
}

impl Connection {
    pub(super) fn new(
        mut link: Link<Transport>,
        session: SessionGuard,
        counted: (Option<TableEntry>, Counted),
        state: &Arc<State>,
        started: std::time::Instant,
    ) -> Box<Self> {
        link.pause_frames_over(SMALL_FRAME);
        // Polling a token takes its lock, so each session has a token of its own. One with a key leaves when that does.
        let stopping = match session.0.membership() {
            Some(_) => CancellationToken::new(),
            None => state.stopping.child_token(),
        };
        Box::new(Self {
            link,
            inbox: Inbox::default(),
            account: MemoryAccount::new(state.memory.clone()),
            running: Vec::new(),
            running_bytes: 0,
            pass: None,
            streams: Streams::default(),
            has_cancelled: false,
            has_small_replies: false,
            counted: Some(counted),
            straggler: None,
            log: LogEntry::new(state.clone(), session.0.clone(), started),
            answered: Requests::default(),
            session,
            stopping: Box::pin(stopping.cancelled_owned()),
            goodbye: None,
            exchanged_at: Instant::now(),
            clock: None,
        })
    }

    /// The next request, or `None` when it is time to say goodbye.
    fn poll_request(
        &mut self,
        cx: &mut Context<'_>,
        state: &State,
    ) -> Poll<Result<Option<Request>, LinkError>> {
        self.check_orders();
        let batching = !self.inbox.is_empty()
            && *self.clock.get_or_insert_with(Instant::now) - self.exchanged_at < MAX_BATCH_DELAY;
        if !batching || self.link.is_congested() {
            self.exchange(cx)?;
        }
        if self.is_too_late_to_begin(state) {
            return Poll::Ready(Ok(None));
        }
        if self.link.is_congested() || self.inbox.is_empty() && self.goodbye.is_none() {
            return Poll::Pending;
        }
        // Any reply may be large, so a handler waits for room in the memory budget. The exception is requests that are
        // themselves charged to the budget, since they can free that memory only by running.
        if !self.inbox.is_empty()
            && self.inbox.bytes() <= UNCHARGED
            && self.account.poll_room(cx, self.has_small_replies).is_pending()
        {
            // The replies that have been batched must not wait for the budget too.
            self.exchange(cx)?;
            return Poll::Pending;
        }
        if !self.inbox.is_empty() && !self.pass_gate() {
            self.exchange(cx)?;
            // The gate may have opened before the exchange had the task woken for that.
            if !self.inbox.is_empty() && !self.pass_gate() {
                return Poll::Pending;
            }
        }
        Poll::Ready(Ok(self.inbox.pop()))
    }

    /// Whether a request may begin, as it may not while the session's key moves.
    fn pass_gate(&mut self) -> bool {
        self.session.0.membership().is_none_or(|key| {
            self.pass = key.gate.pass(self.pass.take(), self.inbox.next_is_for_stream());
            self.pass.is_some()
        })
    }

    /// Reads and writes all that it can, and has the task woken when it can do more.
    fn exchange(&mut self, cx: &mut Context<'_>) -> Result<(), LinkError> {
        self.exchanged_at = Instant::now();
        self.clock = None;
        self.pass = None;
        if self.goodbye.is_none() && self.stopping.as_mut().poll(cx).is_ready() {
            self.goodbye = Some((GoodbyeReason::Draining, "the server is stopping".into()));
        }
        while let Poll::Ready(frame) = self.poll_frame(cx) {
            self.receive(frame)?;
        }
        self.session.wake_on_post(cx);
        self.check_orders();
        loop {
            let was_congested = self.link.is_congested();
            if !was_congested {
                self.queue_outbox();
            }
            self.queue_streams(cx);
            let has_more = was_congested || self.link.is_congested() && !self.streams.is_empty();
            self.link.drive(cx, self.is_listening() && self.link.paused_frame().is_none())?;
            if !has_more || self.link.is_congested() {
                break;
            }
        }
        self.update_memory_account();
        self.log.report();
        let session = &self.session.0;
        let activity = session.membership().map_or(&session.activity, |key| &key.gate.activity);
        activity.count_requests(mem::take(&mut self.answered), self.exchanged_at.into());
        let awaits_client =
            self.link.unwritten() > 0 || self.link.resumed_frame_size() > 0 && self.is_listening();
        let moved = self.link.bytes_written() + self.link.bytes_read();
        self.account.check_progress(cx, awaits_client, moved).inspect_err(|_| {
            warn!("ending session {}, which holds buffers that others wait for", self.session.0.id);
        })
    }

    fn receive(&mut self, frame: Result<Frame, LinkError>) -> Result<(), LinkError> {
        let violation = |message| Some((GoodbyeReason::Violation, message));
        match frame {
            Ok(Frame::Cancel(id)) => self.cancel(id),
            Ok(Frame::Credit { id, bytes }) => self.streams.credit(id, bytes),
            // This frame has crossed the goodbye, which tells the client that it had no effect.
            Ok(_) if self.has_said_goodbye() => {}
            Ok(Frame::Request { id, timeout, metadata, payload }) => {
                self.log.received(&payload);
                let deadline = timeout.map(|timeout| (Instant::now() + timeout).into_std());
                let cancellations = self.session.0.cancellations.clone();
                let stream = self.streams.slot_for(id);
                self.inbox.push(Request { id, deadline, metadata, payload, cancellations, stream });
            }
            Ok(Frame::Leave) => self.goodbye = Some((GoodbyeReason::Moved, String::new())),
            Ok(Frame::Stay { bound }) => self.session.declined(bound),
            Ok(_) => self.goodbye = violation("a frame came out of place".into()),
            Err(LinkError::Frame(error)) if !self.has_said_goodbye() => {
                self.goodbye = violation(error.to_string())
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Cancels a request, unless the cancel has crossed its reply.
    fn cancel(&mut self, id: u64) {
        self.streams.cancel(id);
        if self.running.contains(&id) || self.inbox.contains(id) {
            self.has_cancelled = true;
            self.session.0.cancellations.cancel(id);
        }
    }

    /// The next frame, if the session has room for it. Memory for a large frame is reserved first.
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

    /// Whether the session reads from its client now. While memory is short it reads no request ahead, except for the
    /// rest of a frame that it has reserved.
    fn is_listening(&self) -> bool {
        let reads_ahead = !self.inbox.is_empty() && self.link.resumed_frame_size() == 0;
        // Requests that outlast the goodbye can still be cancelled.
        let wants_frames = match self.goodbye_reason() {
            None => true,
            Some(reason) => self.has_said_goodbye() && reason != GoodbyeReason::Violation,
        };
        wants_frames && self.inbox.has_room() && !(reads_ahead && self.account.is_short())
    }

    /// Tells the memory account how many bytes the session holds now.
    fn update_memory_account(&mut self) {
        let pushes = match self.link.is_congested() {
            true => self.session.backlog(self.account.is_short()),
            false => 0,
        };
        let requests = self.link.resumed_frame_size() + self.inbox.bytes() + self.running_bytes;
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
}
