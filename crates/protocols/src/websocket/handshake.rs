//! The server's response, which tells a WebSocket from other HTTP.

use serde::{Deserialize, Serialize};

use crate::dialect::Phase;

/// How a response begins that switches protocols. Any byte matches the `x`.
const STATUS_LINE: &[u8] = b"HTTP/1.x 101";
/// Where the status code begins in [`STATUS_LINE`].
const STATUS_CODE: usize = 9;
/// Only the response to a WebSocket's handshake has this header.
const ACCEPT_HEADER: &[u8] = b"sec-websocket-accept:";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Handshake {
    /// So many bytes into the status line.
    Status(usize),
    Headers(Headers),
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Headers {
    /// So many bytes into a line, not counting a carriage return.
    column: usize,
    /// Whether the line has begun as [`ACCEPT_HEADER`] does so far.
    matches: bool,
    /// Whether that header has come.
    accepts: bool,
}

impl Default for Handshake {
    fn default() -> Self {
        Self::Status(0)
    }
}

impl Handshake {
    /// Reads the next `byte`, and returns the phase that the connection is in after it.
    pub(super) fn read(&mut self, byte: u8) -> Phase {
        match self {
            Self::Status(at)
                if !STATUS_LINE.get(*at).is_some_and(|it| [byte, b'x'].contains(it)) =>
            {
                return if *at >= STATUS_CODE { Phase::Passing } else { Phase::Foreign };
            }
            Self::Status(at) if *at + 1 < STATUS_LINE.len() => *at += 1,
            Self::Status(_) => {
                *self = Self::Headers(Headers { column: 1, matches: false, accepts: false });
            }
            Self::Headers(headers) => return headers.read(byte),
        }
        Phase::Opening
    }
}

impl Headers {
    fn read(&mut self, byte: u8) -> Phase {
        match byte {
            b'\r' => {}
            b'\n' if self.column == 0 && self.accepts => return Phase::Open,
            b'\n' if self.column == 0 => return Phase::Passing,
            b'\n' => *self = Self { column: 0, matches: true, accepts: self.accepts },
            _ => {
                self.matches &= ACCEPT_HEADER.get(self.column) == Some(&byte.to_ascii_lowercase());
                self.column = self.column.saturating_add(1);
                self.accepts |= self.matches && self.column == ACCEPT_HEADER.len();
            }
        }
        Phase::Opening
    }
}
