//! HTTP/2, by RFC 9113.
//!
//! A client is sent away in that document's two steps. The first GOAWAY lets it finish its calls. Most clients then
//! hang up, but grpc-java waits for the server to. So a second GOAWAY, once no call is open, ends the connection.

mod calls;
mod frame;

use std::mem;

use self::calls::Calls;
use self::frame::{CONTINUATION, END_HEADERS, Frame, GOAWAY, HEADERS, PUSH_PROMISE, SETTINGS};
use super::framing::{Framing, Header, Verdict};
use super::{Departure, Phase};

const HIGHEST_STREAM: u32 = u32::MAX >> 1;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Http2 {
    header: Header,
    /// A GOAWAY before the server's first SETTINGS would count as a failed connect, and fail calls.
    has_settings: bool,
    /// No other frame may come between the frames of one block of headers.
    in_header_block: bool,
    is_going_away: bool,
    pub(super) calls: Calls,
}

impl Framing for Http2 {
    fn take(&mut self, byte: u8) -> Verdict {
        let Some(frame @ Frame { length, kind, flags, stream }) =
            Frame::take(&mut self.header, byte)
        else {
            return Verdict::More;
        };
        let is_preface = (kind, flags, stream, length % 6) == (SETTINGS, 0, 0, 0);
        if !mem::replace(&mut self.has_settings, true) && !is_preface {
            return Verdict::Foreign;
        }
        // After the server's own GOAWAY, ours could raise the last stream id, which is an error.
        if kind == GOAWAY {
            return Verdict::Passing;
        }
        self.in_header_block =
            matches!(kind, HEADERS | PUSH_PROMISE | CONTINUATION) && flags & END_HEADERS == 0;
        self.calls.note_servers(frame);
        Verdict::Payload(
            length.into(),
            if self.is_going_away { Phase::Finishing } else { Phase::Open },
        )
    }

    fn is_between_messages(&self) -> bool {
        self.header.is_empty() && !self.in_header_block
    }

    /// A call that crosses the second GOAWAY is past its last stream id, so the client knows that it has not run.
    fn depart(&mut self) -> (Departure, Phase) {
        let ends_output = mem::replace(&mut self.is_going_away, true);
        let (last, phase) = match ends_output {
            false => (HIGHEST_STREAM, Phase::Finishing),
            true => (self.calls.latest(), Phase::Closed),
        };
        let (header, no_error) = ([0, 0, 8, GOAWAY, 0, 0, 0, 0, 0], [0; 4]);
        (
            Departure {
                bytes: [&header[..], &last.to_be_bytes(), &no_error].concat().into(),
                ends_output,
            },
            phase,
        )
    }
}
