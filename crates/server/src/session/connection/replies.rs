//! The start and the end of one request, in ordered and concurrent sessions alike.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::Instant;
use tracing::{Instrument, Span, debug_span};
use zklb_log::warn;
use zklb_wire::{Frame, GoodbyeReason, Status};

use super::Connection;
use crate::session::account::SMALL_FRAME;
use crate::session::failure::{Failure, classify};
use crate::session::gate::Pass;
use crate::session::handler::Handler;
use crate::session::inbox::Inbox;
use crate::session::reply_stream::StreamSlot;
use crate::session::request::Request;
use crate::state::State;
use crate::state::metrics::Event;
use crate::state::request_limit::Running;

/// The result of a handler, or its panic.
pub(super) type Outcome = thread::Result<Result<Bytes, Failure>>;

/// What the connection remembers of a request while its handler runs.
pub(super) struct InFlight<'a> {
    id: u64,
    size: usize,
    at: Option<Instant>,
    stream: Option<Arc<StreamSlot>>,
    _running: Running<'a>,
    pass: Option<Pass>,
}

pub(super) fn handle(
    handler: &mut impl Handler,
    request: Request,
    span: Span,
) -> impl Future<Output = Outcome> {
    AssertUnwindSafe(async { handler.handle(request).await }).catch_unwind().instrument(span)
}

impl Connection {
    /// Counts a request as running. If it has expired or the server is overloaded, answers it at once and returns
    /// `None`.
    pub(super) fn begin<'a>(
        &mut self,
        request: &Request,
        state: &'a State,
    ) -> Option<InFlight<'a>> {
        let id = request.id;
        let size = request.size();
        let pass = self.pass.take();
        let clock = self.clock.take();
        let status = if request.deadline.is_some_and(|at| at <= Instant::now().into_std()) {
            Status::Expired
        } else if request.stream.is_some() && self.streams.is_full() {
            Status::Overloaded
        } else if let Some(_running) = state.request_limit.begin() {
            self.running.push(id);
            self.running_bytes += size;
            return Some(InFlight {
                id,
                size,
                at: (state.metrics.is_enabled() || state.work.is_wanted())
                    .then(|| clock.unwrap_or_else(Instant::now)),
                stream: request.stream.clone(),
                _running,
                pass,
            });
        } else {
            Status::Overloaded
        };
        self.reply(id, status, Bytes::new());
        self.answered.note_call(Duration::ZERO, true);
        state.metrics.record(Event::Answered(status, None));
        None
    }

    pub(super) fn span(&self, request: &Request) -> Span {
        debug_span!(
            target: "zklb_server",
            parent: None,
            "request",
            session = %self.session.0.id,
            id = request.id,
            traceparent = request.metadata("traceparent"),
        )
    }

    /// Counts a request as ended, and queues its reply.
    pub(super) fn finish(
        &mut self,
        InFlight { id, size, at, stream, pass, .. }: InFlight<'_>,
        outcome: Outcome,
        state: &State,
    ) {
        if let Some(index) = self.running.iter().position(|other| *other == id) {
            self.running.swap_remove(index);
        }
        let (status, payload) = match outcome {
            Ok(result) => encode(result, self.session.0.max_payload),
            Err(_panic) => {
                self.give_up_after_panic();
                (Status::Panicked, Bytes::new())
            }
        };
        self.running_bytes -= size;
        self.has_small_replies = payload.len() <= SMALL_FRAME;
        self.queue_outbox();
        let key = self.session.0.membership().map(|key| &key.gate);
        let is_streaming =
            status == Status::Ok && stream.is_some_and(|slot| self.streams.open(id, &slot, key));
        self.reply(id, if is_streaming { Status::Streaming } else { status }, payload);
        self.pass = pass.filter(|_| self.goodbye.is_none());
        let took = at.map(|at| *self.clock.insert(Instant::now()) - at);
        if let Some(took) = took {
            self.answered.note_call(took, !matches!(status, Status::Ok | Status::Cancelled));
        }
        state.metrics.record(match status {
            Status::Cancelled => Event::Cancelled(took),
            Status::CutOff => Event::Answered(Status::Failed, took),
            _ => Event::Answered(status, took),
        });
    }

    fn reply(&mut self, id: u64, status: Status, payload: Bytes) {
        if self.has_cancelled {
            self.session.0.cancellations.forget(id);
        }
        self.queue(Frame::Reply { id, status, payload });
    }

    /// Ends the session after a panic. The handler's state cannot be trusted any more, so the requests that have not
    /// begun do not run.
    fn give_up_after_panic(&mut self) {
        warn!("the handler of session {} panicked; closing that session", self.session.0.id);
        self.inbox = Inbox::default();
        if !self.has_said_goodbye() {
            self.goodbye = Some((GoodbyeReason::Other, "the handler panicked".into()));
        }
    }
}

pub(super) fn encode(result: Result<Bytes, Failure>, limit: usize) -> (Status, Bytes) {
    let failed = |status, mut message: String| {
        message.truncate(message.floor_char_boundary(limit));
        (status, message.into())
    };
    match result {
        Ok(reply) if reply.len() <= limit => (Status::Ok, reply),
        Ok(reply) => {
            let size = reply.len();
            failed(Status::Failed, format!("a reply of {size} bytes is over the limit of {limit}"))
        }
        Err(failure) => match classify(&failure) {
            (Status::Overloaded, _) => (Status::Overloaded, Bytes::new()),
            (status, message) => failed(status, message),
        },
    }
}
