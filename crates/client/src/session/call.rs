//! One request, from the moment that it is sent until its one outcome.

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::Instant;
use tracing::Span;
use tracing::field::display;
use zklb_registry::settings::value::YEAR;

use crate::error::CallError;
use crate::metrics::Stopwatch;
use crate::session::request::Request;

pub(crate) type Outcome = Result<Bytes, CallError>;

/// The application's end of a call, and what is held until the call ends.
struct Caller {
    answer: oneshot::Sender<Outcome>,
    stopwatch: Option<Stopwatch>,
    /// `None` if nobody listens.
    span: Option<Box<Span>>,
    bulkhead: Option<OwnedSemaphorePermit>,
}

/// To copy it from queue to queue costs less than to box it, so what few calls have is boxed to keep it small.
pub(crate) struct Call {
    pub(crate) id: u64,
    pub(crate) request: Request,
    pub(crate) deadline: Option<Instant>,
    /// `None` once it has ended. One that has timed out stays until its server answers it.
    caller: Option<Caller>,
    /// How many lost servers may have run it.
    pub(crate) losses: u8,
    pub(crate) retries: u32,
    /// The last failure after which it may have run.
    pub(crate) earlier: Option<Box<CallError>>,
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
        let losses = 0;
        let retries = 0;
        let earlier = None;
        (Self { id: 0, request, deadline, caller, losses, retries, earlier, _slots: None }, outcome)
    }

    /// Gives it its place in the bulkhead, which it holds until it ends, and in its session's
    /// pipeline, which it holds until it is dropped.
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

    pub(crate) fn number(&mut self, id: u64) {
        self.id = id;
        if let Some(Caller { span: Some(span), .. }) = &self.caller {
            span.record("id", id);
        }
    }

    /// It is to be sent again after `error`.
    pub(crate) fn count_retry(&mut self, error: CallError) {
        self.retries += 1;
        self.earlier =
            Some(error).filter(CallError::may_have_run).map(Box::new).or(self.earlier.take());
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.caller.is_none()
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.caller.as_ref().is_some_and(|caller| !caller.answer.is_closed())
    }

    /// Whether the application has dropped it before its end.
    pub(crate) fn is_dropped(&self) -> bool {
        !self.has_ended() && !self.is_awaited()
    }

    pub(crate) fn is_late(&self, now: Instant) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    /// Only the first outcome counts.
    pub(crate) fn end(&mut self, outcome: Outcome) {
        let Some(Caller { answer, stopwatch, span, bulkhead }) = self.caller.take() else { return };
        // "Did not run" must hold for every try that the request has had.
        let outcome = outcome.map_err(|error| match self.earlier.take() {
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
        // The caller's next request must find this one's place free.
        drop(bulkhead);
        let _ = answer.send(outcome);
    }
}
