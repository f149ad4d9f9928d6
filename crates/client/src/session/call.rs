//! One request, from the moment that it is sent until its one outcome.

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;
use tracing::Span;
use tracing::field::display;
use zklb_registry::settings::value::YEAR;

use crate::error::CallError;
use crate::metrics::Stopwatch;
use crate::session::reply_stream::Sink;
use crate::session::request::Request;

pub(crate) type Outcome = Result<Bytes, CallError>;

/// The channel to the caller, and the resources that are released when the call ends.
struct Caller {
    answer: oneshot::Sender<Outcome>,
    stopwatch: Option<Stopwatch>,
    /// `None` if no subscriber records the span.
    span: Option<Box<Span>>,
    bulkhead: Option<OwnedSemaphorePermit>,
}

/// A request and its progress. Moving it between queues costs less than boxing it, so the fields that few calls use are
/// boxed to keep it small.
pub(crate) struct Call {
    pub(crate) id: u64,
    pub(crate) request: Request,
    pub(crate) deadline: Option<Instant>,
    /// `None` once the call has ended. A call that has timed out is kept until its server answers it.
    caller: Option<Caller>,
    /// How many servers have been lost that may have run the request.
    pub(crate) losses: u8,
    pub(crate) retries: u32,
    /// The last failure after which the request may have run.
    pub(crate) earlier_failure: Option<Box<CallError>>,
    /// Set if the reply is to be a stream.
    pub(crate) sink: Option<Sink>,
    _slots: Option<OwnedSemaphorePermit>,
}

impl Call {
    pub(crate) fn new(
        mut request: Request,
        stopwatch: Option<Stopwatch>,
        span: Span,
    ) -> (Self, oneshot::Receiver<Outcome>) {
        let (answer, outcome) = oneshot::channel();
        request.timeout = request.timeout.map(|timeout| timeout.min(YEAR));
        let deadline = request.timeout.map(|timeout| Instant::now() + timeout);
        let span = (!span.is_disabled()).then(|| span.into());
        let caller = Some(Caller { answer, stopwatch, span, bulkhead: None });
        let call = Self {
            id: 0,
            request,
            deadline,
            caller,
            losses: 0,
            retries: 0,
            earlier_failure: None,
            sink: None,
            _slots: None,
        };
        (call, outcome)
    }

    /// Gives the call its permits. It holds the bulkhead's until it ends, and the session's slots until it is dropped.
    pub(crate) fn hold(
        &mut self,
        bulkhead: Option<OwnedSemaphorePermit>,
        slots: OwnedSemaphorePermit,
    ) {
        self._slots = Some(slots);
        if let Some(caller) = &mut self.caller {
            caller.bulkhead = bulkhead;
        }
    }

    pub(crate) fn set_id(&mut self, id: u64) {
        self.id = id;
        if let Some(Caller { span: Some(span), .. }) = &self.caller {
            span.record("id", id);
        }
    }

    /// Records that the request is to be sent again after `error`.
    pub(crate) fn count_retry(&mut self, error: CallError) {
        self.retries += 1;
        self.earlier_failure = Some(error)
            .filter(CallError::may_have_run)
            .map(Box::new)
            .or(self.earlier_failure.take());
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.caller.is_none()
    }

    /// Whether the caller still waits for the outcome.
    pub(crate) fn is_awaited(&self) -> bool {
        self.caller.as_ref().is_some_and(|caller| !caller.answer.is_closed())
    }

    /// Whether the application has dropped the call before it ended.
    pub(crate) fn is_dropped(&self) -> bool {
        !self.has_ended() && !self.is_awaited()
    }

    pub(crate) fn is_late(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    /// Gives the caller its outcome. Any later outcome is ignored.
    pub(crate) fn end(&mut self, outcome: Outcome) {
        let Some(Caller { answer, stopwatch, span, bulkhead }) = self.caller.take() else { return };
        // An error may say "did not run" only if that holds for every try of the request.
        let outcome = outcome.map_err(|error| match self.earlier_failure.take() {
            Some(_) if error == CallError::Expired => CallError::TimedOut,
            Some(earlier) if !error.may_have_run() => *earlier,
            _ => error,
        });
        if let Some(stopwatch) = stopwatch {
            stopwatch.stop(outcome.as_ref().err());
        }
        if let (Some(span), Err(error)) = (span, &outcome) {
            span.record("error", display(error));
        }
        // The place is freed first, so that the caller's next request finds it free.
        drop(bulkhead);
        let _ = answer.send(outcome);
    }
}
