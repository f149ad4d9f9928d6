//! HTTP/2, by RFC 9113.

use std::mem;

use super::framing::{Framing, Header, Verdict};
use super::{Departure, Phase};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PUSH_PROMISE: u8 = 5;
const GOAWAY: u8 = 7;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

/// With no error and the highest stream id, so that the client gives up no call that it has begun.
const GRACEFUL_GOAWAY: &[u8] =
    &[0, 0, 8, GOAWAY, 0, 0, 0, 0, 0, 0x7f, 0xff, 0xff, 0xff, 0, 0, 0, 0];

#[derive(Clone, Debug, Default)]
pub(super) struct Http2 {
    header: Header,
    /// A GOAWAY before the server's first SETTINGS would count as a failed connect, and fail calls.
    has_settings: bool,
    /// No other frame may come between the frames of one block of headers.
    in_header_block: bool,
    /// Some of the streams whose response has begun and not ended. 0 is a free place.
    open: [u32; 4],
}

impl Http2 {
    /// A GOAWAY is best sent while there is none. hyper's client, and so tonic's, otherwise fails its next call.
    pub(super) fn has_open_response(&self) -> bool {
        self.open != [0; 4]
    }

    fn track(&mut self, kind: u8, flags: u8, stream: u32) {
        let ends = kind == RST_STREAM || matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0;
        let (old, new) = match ends {
            true => (stream, 0),
            false if kind == HEADERS && !self.open.contains(&stream) => (0, stream),
            false => return,
        };
        if let Some(place) = self.open.iter_mut().find(|place| **place == old) {
            *place = new;
        }
    }
}

impl Framing for Http2 {
    fn take(&mut self, byte: u8) -> Verdict {
        let &[high, middle, low, kind, flags, a, b, c, d] = self.header.push(byte) else {
            return Verdict::More;
        };
        self.header.clear();
        let length = u32::from_be_bytes([0, high, middle, low]);
        let is_preface = (kind, flags, [a, b, c, d], length % 6) == (SETTINGS, 0, [0; 4], 0);
        if !mem::replace(&mut self.has_settings, true) && !is_preface {
            return Verdict::Foreign;
        }
        self.in_header_block =
            matches!(kind, HEADERS | PUSH_PROMISE | CONTINUATION) && flags & END_HEADERS == 0;
        self.track(kind, flags, u32::from_be_bytes([a, b, c, d]));
        // After the server's own GOAWAY, ours would raise the last stream id, which is an error.
        if kind == GOAWAY { Verdict::Passing } else { Verdict::Payload(length.into(), Phase::Open) }
    }

    fn is_between_messages(&self) -> bool {
        self.header.is_empty() && !self.in_header_block
    }

    fn departure(&self) -> (Departure, Phase) {
        (Departure { bytes: GRACEFUL_GOAWAY, ends_output: false }, Phase::Passing)
    }
}
