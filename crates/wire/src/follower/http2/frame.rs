//! The header of an HTTP/2 frame.

use crate::follower::framing::Header;

pub(super) const DATA: u8 = 0;
pub(super) const HEADERS: u8 = 1;
pub(super) const RST_STREAM: u8 = 3;
pub(super) const SETTINGS: u8 = 4;
pub(super) const PUSH_PROMISE: u8 = 5;
pub(super) const GOAWAY: u8 = 7;
pub(super) const CONTINUATION: u8 = 9;

pub(super) const END_STREAM: u8 = 1;
pub(super) const END_HEADERS: u8 = 4;

#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub(super) length: u32,
    pub(super) kind: u8,
    pub(super) flags: u8,
    pub(super) stream: u32,
}

impl Frame {
    /// Adds `byte` to `header`, and empties that once it is whole.
    pub(super) fn take(header: &mut Header, byte: u8) -> Option<Self> {
        let &[high, middle, low, kind, flags, a, b, c, d] = header.push(byte) else { return None };
        header.clear();
        let (length, stream) = ([0, high, middle, low], [a & 0x7f, b, c, d]);
        Some(Self {
            length: u32::from_be_bytes(length),
            kind,
            flags,
            stream: u32::from_be_bytes(stream),
        })
    }
}
