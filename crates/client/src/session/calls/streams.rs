//! The streamed replies of a session. A call ends when its stream begins, so a stream holds up no other call.

use std::task::Context;

use bytes::Bytes;
use zklb_wire::{Frame, Status};

use super::{Calls, failure};
use crate::error::CallError;
use crate::session::call::Call;

impl Calls {
    pub(crate) fn any_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    /// Takes in a successful reply to `call`, in case that has asked for a stream.
    pub(super) fn begin_stream(&mut self, call: &mut Call, status: Status, payload: &Bytes) {
        let Some(sink) = call.sink.take() else { return };
        if status == Status::Streaming {
            self.streams.push((call.id, sink));
        } else {
            sink.part(payload.clone());
            sink.end(Ok(()));
        }
    }

    /// Handles a part or an end, which may have crossed its stream's cancel. Returns false if the frame is neither, or
    /// the server had no credit for it.
    pub(crate) fn feed_stream(&mut self, frame: Frame) -> bool {
        match frame {
            Frame::Part { id, payload } => {
                self.streams.iter().find(|it| it.0 == id).is_none_or(|(_, sink)| sink.part(payload))
            }
            Frame::End { id, status, message } => {
                for (_, sink) in self.streams.extract_if(.., |it| it.0 == id) {
                    sink.end(match failure(status, message.as_bytes()) {
                        _ if status == Status::Ok => Ok(()),
                        error if error.may_have_run() => Err(error),
                        _ => Err(CallError::Failed(format!("{status:?}").to_lowercase())),
                    });
                }
                true
            }
            _ => false,
        }
    }

    /// Passes the credits and cancels that are due to `queue`, and has the task woken when there are more.
    pub(crate) fn poll_streams(&mut self, cx: &Context<'_>, mut queue: impl FnMut(Frame) -> u64) {
        self.streams.retain(|&(id, ref sink)| {
            let credit = sink.poll_credit(cx);
            match credit {
                Some(0) => {}
                Some(bytes) => _ = queue(Frame::Credit { id, bytes }),
                None => _ = queue(Frame::Cancel(id)),
            }
            credit.is_some()
        });
    }
}
