//! The header of an HTTP/2 frame.

use crate::cursor::Cursor;

pub(super) const DATA: u8 = 0;
pub(super) const HEADERS: u8 = 1;
pub(super) const RST_STREAM: u8 = 3;
pub(super) const SETTINGS: u8 = 4;
pub(super) const PUSH_PROMISE: u8 = 5;
pub(super) const GOAWAY: u8 = 7;
pub(super) const CONTINUATION: u8 = 9;

pub(super) const END_STREAM: u8 = 0x01;
pub(super) const END_HEADERS: u8 = 0x04;
pub(super) const PADDED: u8 = 0x08;
pub(super) const PRIORITY: u8 = 0x20;

#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) length: u32,
    pub(super) kind: u8,
    pub(super) flags: u8,
    pub(super) stream: u32,
}

impl Frame {
    /// Adds `byte` to the header at `cursor`, and returns the frame once that is whole.
    pub(super) fn read(cursor: &mut Cursor, byte: u8) -> Option<Self> {
        let &[high, middle, low, kind, flags, a, b, c, d] = cursor.header.push(byte) else {
            return None;
        };
        let length = u32::from_be_bytes([0, high, middle, low]);
        cursor.begin_payload(length.into());
        Some(Self { length, kind, flags, stream: u32::from_be_bytes([a & 0x7f, b, c, d]) })
    }

    pub(super) fn ends_stream(self) -> bool {
        matches!(self.kind, DATA | HEADERS) && self.flags & END_STREAM != 0
    }
}

/// A GOAWAY with no error.
pub(super) fn goaway(last_stream: u32) -> Vec<u8> {
    let header = [0, 0, 8, GOAWAY, 0, 0, 0, 0, 0];
    [&header[..], &last_stream.to_be_bytes(), &[0; 4]].concat()
}
