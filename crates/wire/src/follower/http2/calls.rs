//! Which calls are open on an HTTP/2 connection. That takes both directions: a call that has no answer yet, and one
//! that its client cancels, show only in the client's frames.

use super::frame::{DATA, END_STREAM, Frame, HEADERS, PUSH_PROMISE, RST_STREAM};
use crate::follower::framing::Header;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const MAX_OPEN: usize = 1024;

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(in crate::follower) struct Calls {
    /// How much of the preface the client has sent.
    prefaced: usize,
    header: Header,
    /// The bytes that are left of the client's frame.
    skip: usize,
    /// Their stream ids, in rising order.
    open: Vec<u32>,
    latest: u32,
    /// Set for good by a wrong preface, a push, or too many calls.
    has_lost_track: bool,
}

impl Calls {
    /// Whether any is open, if that is known.
    pub(in crate::follower) fn any_open(&self) -> Option<bool> {
        (self.prefaced == PREFACE.len() && !self.has_lost_track).then_some(!self.open.is_empty())
    }

    /// The stream id of the last that has begun.
    pub(super) fn latest(&self) -> u32 {
        self.latest
    }

    pub(in crate::follower) fn follow_client(&mut self, mut bytes: &[u8]) {
        while !self.has_lost_track {
            let skipped = self.skip.min(bytes.len());
            self.skip -= skipped;
            let Some((&byte, rest)) = bytes[skipped..].split_first() else { return };
            bytes = rest;
            if let Some(&expected) = PREFACE.get(self.prefaced) {
                (self.prefaced, self.has_lost_track) = (self.prefaced + 1, byte != expected);
            } else if let Some(frame) = Frame::take(&mut self.header, byte) {
                self.skip = frame.length as usize;
                self.note_clients(frame);
            }
        }
    }

    fn note_clients(&mut self, Frame { kind, stream, .. }: Frame) {
        match kind {
            HEADERS if stream > self.latest && self.open.len() == MAX_OPEN => {
                self.has_lost_track = true
            }
            HEADERS if stream > self.latest => {
                self.latest = stream;
                self.open.push(stream);
            }
            RST_STREAM => self.end(stream),
            _ => {}
        }
    }

    pub(super) fn note_servers(&mut self, Frame { kind, flags, stream, .. }: Frame) {
        match kind {
            DATA | HEADERS if flags & END_STREAM != 0 => self.end(stream),
            RST_STREAM => self.end(stream),
            PUSH_PROMISE => self.has_lost_track = true,
            _ => {}
        }
    }

    fn end(&mut self, stream: u32) {
        if let Ok(index) = self.open.binary_search(&stream) {
            self.open.remove(index);
        }
    }
}
