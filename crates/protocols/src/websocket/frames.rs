//! The frames of one direction of a WebSocket.

use serde::{Deserialize, Serialize};

use crate::Peer;
use crate::cursor::Cursor;

const FIN: u8 = 0x80;
const MASKED: u8 = 0x80;
/// Set on a message that an extension has compressed.
const COMPRESSED: u8 = 0x40;
const MASK_LENGTH: u64 = 4;

const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;

/// A close frame with the code 1012. The client answers with one of its own, on which the server ends the connection.
pub(super) const SERVICE_RESTART: &[u8] = &[FIN | CLOSE, 2, 0x03, 0xf4];

/// A binary message and then that close frame, as a client sends them. Their masks are zero.
pub(super) fn clients_last_message(payload: &[u8]) -> Vec<u8> {
    let frame = |first, payload: &[u8]| {
        [&[first, MASKED | payload.len() as u8, 0, 0, 0, 0], payload].concat()
    };
    [frame(FIN | BINARY, payload), frame(FIN | CLOSE, &SERVICE_RESTART[2..])].concat()
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Frames {
    pub(crate) cursor: Cursor,
    /// Set between the fragments of a message.
    pub(crate) in_message: bool,
    pub(crate) payload: Payload,
}

/// What it takes to read the payload of the frame at the cursor. A client's begins with its mask.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Payload {
    /// Whether it is part of a message, and not of a control frame.
    is_data: bool,
    mask: [u8; 4],
    /// How many bytes have been read, the mask's included.
    position: u64,
}

impl Payload {
    /// Takes the next `bytes`, and returns those of a message among them, unmasked.
    pub(super) fn unmask(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut data = Vec::new();
        for byte in bytes.iter().filter(|_| self.is_data) {
            let key = &mut self.mask[(self.position % MASK_LENGTH) as usize];
            if self.position < MASK_LENGTH {
                *key = *byte
            } else {
                data.push(byte ^ *key)
            }
            self.position += 1;
        }
        data
    }
}

/// What has been read.
pub(super) enum Event {
    /// A text or binary message begins.
    Message {
        is_compressed: bool,
    },
    /// The bytes are of a frame's payload.
    Payload,
    Close,
    Invalid,
}

impl Frames {
    /// A close frame between a message's fragments would lose that message.
    pub(super) fn is_between_messages(&self) -> bool {
        self.cursor.is_between_frames() && !self.in_message
    }

    /// Reads a byte of a header or a piece of a payload, and returns how many bytes that was.
    pub(super) fn read(&mut self, source: Peer, bytes: &[u8]) -> (usize, Option<Event>) {
        match self.cursor.skip_payload(bytes) {
            Some(skipped) => (skipped, Some(Event::Payload)),
            None => (1, self.read_header(source, bytes[0])),
        }
    }

    fn read_header(&mut self, source: Peer, byte: u8) -> Option<Event> {
        let &[first, second, ref extended @ ..] = self.cursor.header.push(byte) else {
            return None;
        };
        let is_masked = second & MASKED != 0;
        if is_masked != (source == Peer::Client) {
            return Some(Event::Invalid);
        }
        let length = match (second & !MASKED, extended) {
            (length @ ..126, []) => length.into(),
            (126, &[high, low]) => u16::from_be_bytes([high, low]).into(),
            (127, extended) => u64::from_be_bytes(extended.try_into().ok()?),
            _ => return None,
        };
        self.cursor.begin_payload(length.saturating_add(if is_masked { MASK_LENGTH } else { 0 }));
        let position = if is_masked { 0 } else { MASK_LENGTH };
        self.payload = Payload { is_data: false, mask: [0; 4], position };
        match first & 0x0f {
            opcode @ (CONTINUATION | TEXT | BINARY) => {
                self.in_message = first & FIN == 0;
                self.payload.is_data = true;
                let is_compressed = first & COMPRESSED != 0;
                (opcode != CONTINUATION).then_some(Event::Message { is_compressed })
            }
            CLOSE => Some(Event::Close),
            // These may come between a message's fragments.
            PING | PONG => None,
            _ => Some(Event::Invalid),
        }
    }
}
