//! Which calls are open on an HTTP/2 connection. A call is open until both peers have ended it, or either has reset it.

use std::time::Instant;

use super::frame::{DATA, Frame, HEADERS, PUSH_PROMISE, RST_STREAM};
use crate::Requests;

/// Servers commonly allow 100 to 1,000 calls at once. This bounds the memory of a connection that has more.
const MAX_OPEN: usize = 16 * 1024;
/// The entries of HPACK's static table with which a good response begins: the statuses 200, 204, 206 and 304. Any other
/// status would take the dynamic table to decode, and counts as a failure.
const STATUS_200: u8 = 0x88;
const STATUS_304: u8 = 0x8b;

/// A call that the server has yet to end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub(crate) stream: u32,
    began_at: Instant,
    response: Response,
}

/// How much the server has sent on a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Response {
    None,
    Headers,
    Body,
}

impl Call {
    /// A call that another process has seen the start of.
    pub(crate) fn resume(stream: u32, now: Instant) -> Self {
        Self { stream, began_at: now, response: Response::Body }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Calls {
    /// In the order of their stream ids.
    pub(crate) unanswered: Vec<Call>,
    /// The stream ids of the calls whose request the client has yet to end, in rising order.
    pub(crate) uploading: Vec<u32>,
    /// The stream id of the last call that has begun.
    pub(crate) latest: u32,
    /// Set for good by a wrong preface, a push, or too many calls.
    pub(crate) has_lost_track: bool,
    pub(crate) answered: Requests,
    /// Set while the server's next byte is the first of a response's headers, with whether those end the response.
    pub(crate) awaited_status: Option<bool>,
}

impl Calls {
    pub(super) fn any_open(&self) -> bool {
        !self.unanswered.is_empty() || !self.uploading.is_empty()
    }

    pub(super) fn note_from_client(&mut self, frame: Frame, now: Instant) {
        if frame.kind == HEADERS && frame.stream > self.latest {
            self.has_lost_track |= self.unanswered.len().max(self.uploading.len()) >= MAX_OPEN;
            self.latest = frame.stream;
            self.unanswered.push(Call {
                stream: frame.stream,
                began_at: now,
                response: Response::None,
            });
            self.uploading.push(frame.stream);
        }
        if frame.ends_stream() || frame.kind == RST_STREAM {
            self.end_upload(frame.stream);
        }
        // A call that its client gives up has kept the server busy all the same.
        if frame.kind == RST_STREAM
            && let Some(index) = self.find(frame.stream)
        {
            self.end_call(index, false, now);
        }
    }

    pub(super) fn note_from_server(&mut self, frame: Frame, now: Instant) {
        self.has_lost_track |= frame.kind == PUSH_PROMISE;
        self.awaited_status = None;
        if frame.kind == RST_STREAM {
            self.end_upload(frame.stream);
        }
        let Some(index) = self.find(frame.stream) else { return };
        let response = &mut self.unanswered[index].response;
        let has_failed = match (frame.kind, *response) {
            (HEADERS, Response::None) => {
                *response = Response::Headers;
                self.awaited_status = Some(frame.ends_stream());
                false
            }
            (DATA, _) => {
                *response = Response::Body;
                false
            }
            // Trailers with no message before them carry an error of gRPC.
            (HEADERS, Response::Headers) | (RST_STREAM, _) => true,
            _ => false,
        };
        if frame.ends_stream() || frame.kind == RST_STREAM {
            self.end_call(index, has_failed, now);
        }
    }

    /// Takes in the `first` byte of a piece of the server's frame.
    pub(super) fn note_payload_from_server(&mut self, first: u8) {
        let Some(has_no_body) = self.awaited_status.take() else { return };
        // gRPC sends an error as a status of 200 with no body.
        if !(STATUS_200..=STATUS_304).contains(&first) || has_no_body && first == STATUS_200 {
            self.answered.note_failure();
        }
    }

    fn find(&self, stream: u32) -> Option<usize> {
        self.unanswered.binary_search_by_key(&stream, |call| call.stream).ok()
    }

    fn end_call(&mut self, index: usize, has_failed: bool, now: Instant) {
        let call = self.unanswered.remove(index);
        self.answered.note_call(now - call.began_at, has_failed);
    }

    fn end_upload(&mut self, stream: u32) {
        if let Ok(index) = self.uploading.binary_search(&stream) {
            self.uploading.remove(index);
        }
    }
}
