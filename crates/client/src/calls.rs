//! A session's unanswered requests, and what becomes of each when a server is lost. No I/O.

use std::collections::VecDeque;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use zklb_wire::{Frame, Status};

use crate::error::CallError;
use crate::meters::Stopwatch;
use crate::session::Request;

/// A request that has been on this many servers when they died is suspected of killing them.
const MAX_LOSSES: u8 = 5;

type Answer = oneshot::Sender<Result<Bytes, CallError>>;

pub(crate) struct Call {
    id: u64,
    request: Request,
    answer: Answer,
    /// How many lost servers may have run it.
    losses: u8,
    stopwatch: Option<Stopwatch>,
    _slots: Option<OwnedSemaphorePermit>,
}

impl Call {
    pub(crate) fn new(
        request: Request,
        answer: Answer,
        slots: Option<OwnedSemaphorePermit>,
    ) -> Self {
        Self { id: 0, request, answer, losses: 0, stopwatch: None, _slots: slots }
    }

    fn end(self, outcome: Result<Bytes, CallError>) {
        // "Did not run" must hold for every server that the request has been to.
        let honest = |error: CallError| match self.losses > 0 && !error.may_have_run() {
            true => CallError::Interrupted,
            false => error,
        };
        let outcome = outcome.map_err(honest);
        if let Some(stopwatch) = self.stopwatch {
            stopwatch.stop(outcome.as_ref().err());
        }
        let _ = self.answer.send(outcome);
    }
}

#[derive(Default)]
pub(crate) struct Calls {
    last_id: u64,
    /// Handed to the link, each with the position at which its frame ends. Older than `waiting`.
    sent: VecDeque<(Call, u64)>,
    waiting: VecDeque<Call>,
}

impl Calls {
    pub(crate) fn push(&mut self, call: Call, stopwatch: Option<Stopwatch>) {
        self.last_id += 1;
        self.waiting.push_back(Call { id: self.last_id, stopwatch, ..call });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sent.is_empty() && self.waiting.is_empty()
    }

    /// Whether a server owes replies.
    pub(crate) fn any_sent(&self) -> bool {
        !self.sent.is_empty()
    }

    /// Passes each waiting request to `queue`, which returns the position at which its frame ends.
    pub(crate) fn send(&mut self, limit: usize, mut queue: impl FnMut(Frame) -> u64) {
        for call in self.waiting.drain(..) {
            let payload = call.request.payload.clone();
            if payload.len() > limit {
                call.end(Err(CallError::TooLarge { size: payload.len(), limit }));
            } else if !call.answer.is_closed() {
                let end = queue(Frame::Request { id: call.id, payload });
                self.sent.push_back((call, end));
            }
        }
    }

    /// Ends the oldest request. Returns false if `id` is not its id.
    pub(crate) fn answer(&mut self, id: u64, status: Status, payload: Bytes) -> bool {
        let Some((call, _)) = self.sent.pop_front_if(|(call, _)| call.id == id) else {
            return false;
        };
        call.end(match status {
            Status::Ok => Ok(payload),
            Status::Failed => Err(CallError::Failed(String::from_utf8_lossy(&payload).into())),
            Status::Panicked => Err(CallError::Panicked),
        });
        true
    }

    /// The server is gone, and may have run the frames that end at or before `reached`. Whatever is
    /// safe to send again waits for the next server, in order.
    pub(crate) fn take_back(&mut self, reached: u64) {
        for (mut call, end) in self.sent.drain(..).rev() {
            call.losses += u8::from(end <= reached);
            if call.losses < if call.request.idempotent { MAX_LOSSES } else { 1 } {
                self.waiting.push_front(call);
            } else {
                call.end(Err(CallError::Interrupted));
            }
        }
    }

    pub(crate) fn fail_waiting(&mut self, error: &CallError) {
        self.waiting.drain(..).for_each(|call| call.end(Err(error.clone())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ConnectError;

    type Outcome = oneshot::Receiver<Result<Bytes, CallError>>;

    fn push(calls: &mut Calls, request: Request) -> Outcome {
        let (answer, outcome) = oneshot::channel();
        calls.push(Call::new(request, answer, None), None);
        outcome
    }

    /// Sends on a link where the n-th frame ends at position n, and returns the ids.
    fn send(calls: &mut Calls) -> Vec<u64> {
        let mut ids = Vec::new();
        calls.send(10, |frame| {
            let Frame::Request { id, .. } = frame else { panic!("{frame:?}") };
            ids.push(id);
            ids.len() as u64
        });
        ids
    }

    #[test]
    fn after_a_crash_the_unwritten_and_the_idempotent_go_again_in_order() {
        let mut calls = Calls::default();
        let requests = [Request::idempotent("a"), "b".into(), "c".into()];
        let mut outcomes = requests.map(|request| push(&mut calls, request));
        assert_eq!(send(&mut calls), [1, 2, 3]);
        let _later = push(&mut calls, "d".into());

        calls.take_back(2);
        assert_eq!(outcomes[1].try_recv().unwrap(), Err(CallError::Interrupted));
        assert_eq!(send(&mut calls), [1, 3, 4]);
    }

    #[test]
    fn a_request_that_a_lost_server_saw_is_never_said_not_to_have_run() {
        let mut calls = Calls::default();
        let mut outcomes = ["a", "b"].map(|text| push(&mut calls, Request::idempotent(text)));
        send(&mut calls);
        calls.take_back(1);
        calls.fail_waiting(&CallError::Unavailable(ConnectError::AllFull));
        let ran = |outcome: &mut Outcome| outcome.try_recv().unwrap().unwrap_err().may_have_run();
        assert_eq!(outcomes.each_mut().map(ran), [true, false]);
    }

    #[test]
    fn a_request_that_kills_its_servers_is_given_up() {
        let mut calls = Calls::default();
        let mut outcome = push(&mut calls, Request::idempotent("poison"));
        for _ in 0..MAX_LOSSES {
            assert_eq!(send(&mut calls), [1]);
            calls.take_back(u64::MAX);
        }
        assert_eq!(outcome.try_recv().unwrap(), Err(CallError::Interrupted));
    }

    #[test]
    fn abandoned_and_oversized_requests_are_not_sent() {
        let mut calls = Calls::default();
        drop(push(&mut calls, "abandoned".into()));
        let mut large = push(&mut calls, "over ten bytes".into());
        assert!(send(&mut calls).is_empty());
        assert_eq!(large.try_recv().unwrap(), Err(CallError::TooLarge { size: 14, limit: 10 }));
    }
}
