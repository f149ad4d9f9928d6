//! Which calls are open on an HTTP/2 connection. A call is open until both peers have ended it, or either has reset it.

use super::frame::{Frame, HEADERS, PUSH_PROMISE, RST_STREAM};

/// Servers commonly allow 100 to 1,000 calls at once. This bounds the memory of a connection that has more.
const MAX_OPEN: usize = 16 * 1024;

#[derive(Clone, Debug, Default)]
pub(crate) struct Calls {
    /// The stream ids of the calls that the server has yet to end, in rising order.
    pub(crate) unanswered: Vec<u32>,
    /// The stream ids of the calls whose request the client has yet to end, in rising order.
    pub(crate) uploading: Vec<u32>,
    /// The stream id of the last call that has begun.
    pub(crate) latest: u32,
    /// Set for good by a wrong preface, a push, or too many calls.
    pub(crate) has_lost_track: bool,
}

impl Calls {
    pub(super) fn any_open(&self) -> bool {
        !self.unanswered.is_empty() || !self.uploading.is_empty()
    }

    pub(super) fn note_from_client(&mut self, frame: Frame) {
        if frame.kind == HEADERS && frame.stream > self.latest {
            self.has_lost_track |= self.unanswered.len().max(self.uploading.len()) >= MAX_OPEN;
            self.latest = frame.stream;
            self.unanswered.push(frame.stream);
            self.uploading.push(frame.stream);
        }
        if frame.ends_stream() {
            remove(&mut self.uploading, frame.stream);
        }
        self.note_any_reset(frame);
    }

    pub(super) fn note_from_server(&mut self, frame: Frame) {
        self.has_lost_track |= frame.kind == PUSH_PROMISE;
        if frame.ends_stream() {
            remove(&mut self.unanswered, frame.stream);
        }
        self.note_any_reset(frame);
    }

    fn note_any_reset(&mut self, frame: Frame) {
        if frame.kind == RST_STREAM {
            remove(&mut self.unanswered, frame.stream);
            remove(&mut self.uploading, frame.stream);
        }
    }
}

fn remove(streams: &mut Vec<u32>, stream: u32) {
    if let Ok(index) = streams.binary_search(&stream) {
        streams.remove(index);
    }
}
