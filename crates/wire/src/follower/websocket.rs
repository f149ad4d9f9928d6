//! WebSocket, by RFC 6455: an HTTP/1.1 response, and then frames.

use super::framing::{Framing, Header, Verdict};
use super::{Departure, Phase};

const FIN: u8 = 0x80;
const MASKED: u8 = 0x80;
const CLOSE: u8 = 8;

/// The code 1012. The client answers with a close frame of its own, on which the server ends the connection.
const SERVICE_RESTART: &[u8] = &[FIN | CLOSE, 2, 0x03, 0xf4];

/// How a response begins that switches protocols. Any byte matches the `x`.
const STATUS_LINE: &[u8] = b"HTTP/1.x 101";
/// Where the status code begins in that.
const STATUS_CODE: usize = 9;
/// Only the response to a WebSocket's handshake has this header.
const ACCEPT_HEADER: &[u8] = b"sec-websocket-accept:";

#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
pub(super) enum WebSocket {
    /// So many bytes into the status line.
    Status(usize),
    Headers {
        /// So many bytes into a line, not counting a carriage return.
        column: usize,
        /// Whether the line has begun as [`ACCEPT_HEADER`] does so far.
        matches: bool,
        accepts: bool,
    },
    Frames {
        header: Header,
        /// A close frame between a message's fragments would lose that message.
        in_message: bool,
    },
}

impl Default for WebSocket {
    fn default() -> Self {
        Self::Status(0)
    }
}

impl Framing for WebSocket {
    fn take(&mut self, byte: u8) -> Verdict {
        match self {
            Self::Status(at) if ![byte, b'x'].contains(&STATUS_LINE[*at]) => {
                return if *at >= STATUS_CODE { Verdict::Passing } else { Verdict::Foreign };
            }
            Self::Status(at) if *at + 1 < STATUS_LINE.len() => *at += 1,
            Self::Status(_) => *self = Self::Headers { column: 1, matches: false, accepts: false },
            Self::Headers { .. } if byte == b'\r' => {}
            Self::Headers { column: 0, accepts, .. } if byte == b'\n' => {
                if !*accepts {
                    return Verdict::Passing;
                }
                *self = Self::Frames { header: Header::default(), in_message: false };
                return Verdict::Payload(0, Phase::Open);
            }
            Self::Headers { column, matches, .. } if byte == b'\n' => {
                (*column, *matches) = (0, true)
            }
            Self::Headers { column, matches, accepts } => {
                *matches &= ACCEPT_HEADER.get(*column) == Some(&byte.to_ascii_lowercase());
                *column = column.saturating_add(1);
                *accepts |= *matches && *column == ACCEPT_HEADER.len();
            }
            Self::Frames { header, in_message } => return take_of_frame(header, in_message, byte),
        }
        Verdict::More
    }

    fn is_between_messages(&self) -> bool {
        matches!(self, Self::Frames { header, in_message: false } if header.is_empty())
    }

    fn depart(&mut self) -> (Departure, Phase) {
        (Departure { bytes: SERVICE_RESTART.into(), ends_output: false }, Phase::Closed)
    }
}

fn take_of_frame(header: &mut Header, in_message: &mut bool, byte: u8) -> Verdict {
    let (first, length) = match *header.push(byte) {
        [_, second] if second & MASKED != 0 => return Verdict::Foreign,
        [first, length @ ..126] => (first, length.into()),
        [first, 126, high, low] => (first, u16::from_be_bytes([high, low]).into()),
        [first, 127, a, b, c, d, e, f, g, h] => {
            (first, u64::from_be_bytes([a, b, c, d, e, f, g, h]))
        }
        _ => return Verdict::More,
    };
    header.clear();
    match first & 0x0f {
        0..=2 => *in_message = first & FIN == 0,
        CLOSE => return Verdict::Passing,
        // Pings and pongs may come between a message's fragments.
        9 | 10 => {}
        _ => return Verdict::Foreign,
    }
    Verdict::Payload(length, Phase::Open)
}
