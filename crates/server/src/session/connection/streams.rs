//! A connection's streamed replies. Each is sent as far as the client's credit for it goes, so one that the client does
//! not read holds up nothing else.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::StreamExt;
use zklb_wire::{Frame, PART_OVERHEAD, Status};

use super::Connection;
use super::replies::encode;
use crate::session::gate::{Gate, StreamPass};
use crate::session::reply_stream::{Parts, StreamSlot};

/// While a session has this many streams, further requests for one are refused as overloaded.
const MAX_STREAMS: usize = 256;
/// More credit than this is not counted, which bounds what one turn of the task can produce.
const MAX_CREDIT: i64 = 16 << 20;

#[derive(Default)]
pub(super) struct Streams {
    open: VecDeque<Outgoing>,
    /// The latest credit that was for no open stream. It asks for one if its request comes next.
    announced: Option<(u64, u32)>,
}

struct Outgoing {
    id: u64,
    parts: Parts,
    /// A part is sent while this is positive, and may take it below zero.
    credit: i64,
    /// Whether it is in the middle of making a part, where it may hold or be queued for a lock.
    is_pending: bool,
    _pass: Option<StreamPass>,
}

impl Streams {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.open.len() >= MAX_STREAMS
    }

    pub(super) fn credit(&mut self, id: u64, bytes: u32) {
        match self.open.iter_mut().find(|it| it.id == id) {
            Some(stream) => stream.credit = MAX_CREDIT.min(stream.credit + i64::from(bytes)),
            None => self.announced = Some((id, bytes)),
        }
    }

    /// The slot for the reply to a request that has just come, if that is to be a stream.
    pub(super) fn slot_for(&mut self, id: u64) -> Option<Arc<StreamSlot>> {
        let (_, window) = self.announced.take().filter(|(announced, _)| *announced == id)?;
        Some(StreamSlot::new(window).into())
    }

    /// Begins to send the stream that a handler has left in `slot`. Returns false if it has left none.
    pub(super) fn open(&mut self, id: u64, slot: &StreamSlot, key: Option<&Arc<Gate>>) -> bool {
        let Some(parts) = slot.take() else { return false };
        let credit = MAX_CREDIT.min(slot.window.into());
        self.open.push_back(Outgoing {
            id,
            parts,
            credit,
            is_pending: false,
            _pass: key.map(Gate::pass_stream),
        });
        true
    }

    pub(super) fn cancel(&mut self, id: u64) {
        self.open.retain(|stream| stream.id != id);
    }
}

impl Outgoing {
    /// The next part or the end, if either is ready and the client has room.
    fn next_frame(&mut self, limit: usize, cx: &mut Context<'_>) -> Option<Frame> {
        if self.credit <= 0 {
            return None;
        }
        let id = self.id;
        let end = |status, message| Frame::End { id, status, message };
        let polled = catch_unwind(AssertUnwindSafe(|| self.parts.poll_next_unpin(cx)));
        self.is_pending = matches!(polled, Ok(Poll::Pending));
        Some(match polled {
            Ok(Poll::Pending) => return None,
            Ok(Poll::Ready(None)) => end(Status::Ok, String::new()),
            Ok(Poll::Ready(Some(part))) => match encode(part, limit) {
                (Status::Ok, payload) => {
                    self.credit -= (payload.len() + PART_OVERHEAD) as i64;
                    Frame::Part { id, payload }
                }
                (status, message) => end(status, String::from_utf8_lossy(&message).into()),
            },
            Err(_panic) => end(Status::Panicked, String::new()),
        })
    }
}

impl Connection {
    /// Queues parts of the streams in turn. While the link is congested, no stream begins another part. One that has
    /// begun must go on, or a slow client could keep others from a lock.
    pub(super) fn queue_streams(&mut self, cx: &mut Context<'_>) {
        let mut idle = 0;
        while idle < self.streams.open.len() {
            let Some(mut stream) = self.streams.open.pop_front() else { break };
            let may_poll = stream.is_pending || !self.link.is_congested();
            let frame =
                may_poll.then(|| stream.next_frame(self.session.0.max_payload, cx)).flatten();
            idle = if frame.is_some() { 0 } else { idle + 1 };
            if !matches!(frame, Some(Frame::End { .. })) {
                self.streams.open.push_back(stream);
            }
            frame.into_iter().for_each(|frame| self.queue(frame));
        }
    }
}
