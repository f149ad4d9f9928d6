//! Finding the messages in one direction of a connection, without keeping them.

use std::borrow::Cow;
use std::mem;

use serde::{Deserialize, Serialize};

use crate::database::Blob;

/// The most of one message that is ever kept.
const LONGEST_GATHERED: usize = 64 * 1024;

/// A position in a sequence of messages, each of which is a tag, a length and a body.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(super) struct Frames {
    header: [u8; 5],
    /// How many bytes of the header have come. It stays complete until the body has passed.
    header_length: u8,
    body_left: u32,
    /// The start of a body that is wanted, and that has come in several pieces.
    gathered: Blob,
}

/// Consecutive bytes of one message's body.
#[derive(Clone, Copy)]
pub(super) struct Piece<'a> {
    pub(super) tag: u8,
    pub(super) body: &'a [u8],
    pub(super) is_first: bool,
    pub(super) is_last: bool,
}

/// A message's body, or its start if it is long.
pub(super) struct Gathered<'a> {
    pub(super) start: Cow<'a, [u8]>,
    pub(super) is_whole: bool,
}

/// A length that no message can have.
pub(super) struct Malformed;

impl Frames {
    pub(super) fn is_between_messages(&self) -> bool {
        self.header_length == 0
    }

    /// How many bytes of a row or of `COPY` data are to come, but for the last.
    pub(super) fn data_left(&self) -> usize {
        let is_data = matches!(self.header[0], b'D' | b'd');
        if is_data { self.body_left.saturating_sub(1) as usize } else { 0 }
    }

    /// Moves past so many of those bytes.
    pub(super) fn skip_data(&mut self, length: usize) {
        self.body_left -= length.min(self.data_left()) as u32;
    }

    /// Moves `bytes` past the next piece. `None` if they end within a header.
    pub(super) fn next<'a>(
        &mut self,
        bytes: &mut &'a [u8],
    ) -> Result<Option<Piece<'a>>, Malformed> {
        let missing = self.header.get_mut(self.header_length.into()..).ok_or(Malformed)?;
        let is_first = !missing.is_empty();
        if is_first {
            let (part, rest) = bytes.split_at(missing.len().min(bytes.len()));
            missing[..part.len()].copy_from_slice(part);
            *bytes = rest;
            self.header_length += part.len() as u8;
            if part.len() < missing.len() {
                return Ok(None);
            }
            let [_, length @ ..] = self.header;
            self.body_left = u32::from_be_bytes(length).checked_sub(4).ok_or(Malformed)?;
        }
        let (body, rest) = bytes.split_at(bytes.len().min(self.body_left as usize));
        *bytes = rest;
        self.body_left -= body.len() as u32;
        let is_last = self.body_left == 0;
        if is_last {
            self.header_length = 0;
        }
        Ok(Some(Piece { tag: self.header[0], body, is_first, is_last }))
    }

    /// Returns the message once its last `piece` has come. Unless the body `is_needed`, it may be returned empty.
    pub(super) fn gather<'a>(&mut self, piece: Piece<'a>, is_needed: bool) -> Option<Gathered<'a>> {
        if piece.is_first && piece.is_last && piece.body.len() < LONGEST_GATHERED {
            return Some(Gathered { start: piece.body.into(), is_whole: true });
        }
        if is_needed {
            let room = LONGEST_GATHERED.saturating_sub(self.gathered.len());
            self.gathered.extend_from_slice(&piece.body[..piece.body.len().min(room)]);
        }
        piece.is_last.then(|| {
            let start = mem::take(&mut self.gathered).0;
            Gathered { is_whole: start.len() < LONGEST_GATHERED, start: start.into() }
        })
    }
}
