//! HTTP/2, by RFC 9113.
//!
//! A client is sent away in the two steps of section 6.8. The first GOAWAY lets it finish its calls. Most clients then
//! hang up, but grpc-java waits for the server to. So a second GOAWAY, once no call is open, ends the connection.

pub(crate) mod calls;
mod frame;
pub(crate) mod user_agent;

use std::time::{Duration, Instant};

use self::calls::Calls;
use self::frame::{CONTINUATION, END_HEADERS, Frame, GOAWAY, HEADERS, PUSH_PROMISE, SETTINGS};
use self::user_agent::{Tolerance, UserAgent};
use crate::cursor::Cursor;
use crate::dialect::{Dialect, Insertion, Phase};
use crate::timing::{REST, Timing, Urgency, WAIT_FOR_QUIET};
use crate::{Peer, Readiness};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const HIGHEST_STREAM: u32 = u32::MAX >> 1;
/// How long a client has to hear the first GOAWAY, and to hang up by itself.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub(crate) struct Http2 {
    pub(crate) phase: Phase,
    pub(crate) from_server: Cursor,
    /// No other frame may come between the frames of one block of the server's headers.
    pub(crate) in_header_block: bool,
    pub(crate) from_client: Cursor,
    /// How many bytes of the preface the client has sent.
    pub(crate) preface_read: usize,
    pub(crate) calls: Calls,
    pub(crate) user_agent: UserAgent,
}

impl Http2 {
    /// Whether a call is open, if that is known. A frame that the client has only begun may be opening one.
    fn has_open_call(&self) -> Option<bool> {
        let is_known = self.preface_read == PREFACE.len() && !self.calls.has_lost_track;
        is_known.then(|| self.calls.any_open() || !self.from_client.is_between_frames())
    }

    fn read_server(&mut self, bytes: &[u8], now: Instant) -> usize {
        if let Some(skipped) = self.from_server.skip_payload(bytes) {
            self.calls.note_payload_from_server(bytes[0]);
            return skipped;
        }
        let Some(frame) = Frame::read(&mut self.from_server, bytes[0]) else { return 1 };
        let Frame { length, kind, flags, stream } = frame;
        let is_preface = kind == SETTINGS && flags == 0 && stream == 0 && length % 6 == 0;
        self.phase = match self.phase {
            // A GOAWAY before the server's first SETTINGS would count as a failed connect, and fail calls.
            Phase::Opening if is_preface => Phase::Open,
            Phase::Opening => Phase::Foreign,
            // After the server's own GOAWAY, ours could raise the last stream id, which is an error.
            _ if kind == GOAWAY => Phase::Passing,
            phase => phase,
        };
        self.in_header_block =
            matches!(kind, HEADERS | PUSH_PROMISE | CONTINUATION) && flags & END_HEADERS == 0;
        self.calls.note_from_server(frame, now);
        1
    }

    fn read_client(&mut self, bytes: &[u8], now: Instant) -> usize {
        if self.calls.has_lost_track {
            return bytes.len();
        }
        if let Some(expected) = PREFACE.get(self.preface_read) {
            self.calls.has_lost_track = bytes[0] != *expected;
            self.preface_read += 1;
        } else if let Some(skipped) = self.from_client.skip_payload(bytes) {
            self.user_agent.read_payload(&bytes[..skipped]);
            return skipped;
        } else if let Some(frame) = Frame::read(&mut self.from_client, bytes[0]) {
            self.user_agent.begin_frame(frame);
            self.calls.note_from_client(frame, now);
        }
        1
    }

    fn first_goaway_due_at(&self, timing: &Timing) -> Option<Instant> {
        let request = timing.request?;
        match (request.urgency, self.user_agent.tolerance(), self.has_open_call()) {
            (Urgency::Immediate, ..) => Some(request.since),
            (Urgency::Lossless, Tolerance::Unknown, Some(false)) => Some(timing.active_at + REST),
            (Urgency::Lossless, tolerance, _) if tolerance != Tolerance::Graceful => None,
            // The GOAWAY would end the very calls that a drain is waiting for.
            (_, Tolerance::Fragile, Some(true)) => None,
            (.., Some(true)) => Some(request.since + WAIT_FOR_QUIET),
            _ => Some(timing.once_quiet(request)),
        }
    }
}

impl Dialect for Http2 {
    fn phase(&self) -> Phase {
        self.phase
    }

    fn readiness(&self) -> Readiness {
        match (self.user_agent.tolerance(), self.has_open_call()) {
            (Tolerance::Graceful, _) => Readiness::Lossless,
            (_, Some(true)) => Readiness::Busy,
            (Tolerance::Unknown, Some(false)) => Readiness::Resting,
            _ => Readiness::Lossy,
        }
    }

    fn read(&mut self, source: Peer, bytes: &[u8], timing: &Timing) -> usize {
        match source {
            Peer::Client => self.read_client(bytes, timing.now),
            Peer::Server => self.read_server(bytes, timing.now),
        }
    }

    fn opaque_cursor(&mut self, source: Peer) -> Option<&mut Cursor> {
        match source {
            Peer::Client => {
                matches!(self.user_agent, UserAgent::Known(_)).then_some(&mut self.from_client)
            }
            Peer::Server => self.calls.awaited_status.is_none().then_some(&mut self.from_server),
        }
    }

    /// A call that crosses the last GOAWAY is past its last stream id. The client takes it as not run, so it must not.
    fn drops(&self, _: Peer, _: u8, _: &Timing) -> bool {
        self.phase == Phase::Closed
    }

    fn insertion_due_at(&self, source: Peer, timing: &Timing) -> Option<Instant> {
        if source == Peer::Client || !self.from_server.is_between_frames() || self.in_header_block {
            return None;
        }
        match self.phase {
            Phase::Open => self.first_goaway_due_at(timing),
            Phase::Finishing if self.has_open_call() == Some(false) => {
                Some(timing.inserted_at + GRACE)
            }
            _ => None,
        }
    }

    fn insert(&mut self, _: Peer) -> Insertion {
        // A fragile client would fail a call that crosses a first GOAWAY, though the call runs. So it gets only the
        // last one, after which recent versions send such a call again by themselves.
        let skips_first = self.user_agent.tolerance() == Tolerance::Fragile
            && self.has_open_call() == Some(false);
        let is_last = self.phase == Phase::Finishing || skips_first;
        self.phase = if is_last { Phase::Closed } else { Phase::Finishing };
        let last_stream = if is_last { self.calls.latest } else { HIGHEST_STREAM };
        Insertion { bytes: frame::goaway(last_stream), ends_output: is_last }
    }
}
