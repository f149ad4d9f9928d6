//! The bytes of a frame: a four-byte length, a kind, and that kind's fields, all big-endian.

mod read;
pub(crate) mod write;

use bytes::{Buf, BufMut, BytesMut, TryGetError};

use crate::frame::{Frame, GoodbyeReason, Status, VERSION};

const MAGIC: u32 = u32::from_be_bytes(*b"ZKLB");
const LENGTH_BYTES: usize = 4;
/// The most bytes between a frame's length and its payload, which are a request's kind, id and timeout.
const MAX_HEAD: usize = 13;

mod kind {
    pub(super) const HELLO: u8 = 1;
    pub(super) const SEAT: u8 = 2;
    pub(super) const KEEP: u8 = 3;
    pub(super) const WELCOME: u8 = 4;
    pub(super) const REFUSAL: u8 = 5;
    pub(super) const REQUEST: u8 = 6;
    pub(super) const REPLY: u8 = 7;
    pub(super) const PUSH: u8 = 8;
    pub(super) const PING: u8 = 9;
    pub(super) const PONG: u8 = 10;
    pub(super) const GOODBYE: u8 = 11;
    pub(super) const STATE: u8 = 12;
    pub(super) const MOVE: u8 = 13;
    pub(super) const LEAVE: u8 = 14;
    pub(super) const STAY: u8 = 15;
    pub(super) const REQUEST_WITH_METADATA: u8 = 16;
    pub(super) const CANCEL: u8 = 17;
    pub(super) const RUNNING: u8 = 18;
    pub(super) const CREDENTIALS: u8 = 19;
    pub(super) const CREDIT: u8 = 20;
    pub(super) const PART: u8 = 21;
    pub(super) const END: u8 = 22;
    pub(super) const FOLLOW: u8 = 23;
    pub(super) const CATCH_UP: u8 = 24;
}

// A value's code on the wire is its index in its table.
const GOODBYE_REASONS: [GoodbyeReason; 5] = [
    GoodbyeReason::Other,
    GoodbyeReason::Draining,
    GoodbyeReason::Violation,
    GoodbyeReason::Moved,
    GoodbyeReason::Closed,
];
const STATUSES: [Status; 9] = [
    Status::Ok,
    Status::Failed,
    Status::Panicked,
    Status::BadRequest,
    Status::Overloaded,
    Status::Expired,
    Status::Cancelled,
    Status::CutOff,
    Status::Streaming,
];

/// Why bytes are not a frame.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FrameError {
    /// The frame is over the limit, or its declared length is.
    #[error("a frame's content is over the limit of {limit} bytes")]
    TooLarge {
        /// The limit on payloads.
        limit: usize,
    },
    /// The hello is of a version that this crate does not speak.
    #[error("protocol version {0} is not supported, only {VERSION}")]
    Version(u8),
    /// The frame breaks the format in another way.
    #[error("malformed frame: {0}")]
    Malformed(&'static str),
}

impl From<TryGetError> for FrameError {
    fn from(_: TryGetError) -> Self {
        Self::Malformed("it ends before its last field")
    }
}

impl Frame {
    /// Takes the first frame out of `src`, if all of it is there. A frame whose payload would be over `limit` bytes is
    /// an error as soon as its length has arrived. No memory is reserved for a length that is only declared.
    pub fn decode(src: &mut BytesMut, limit: usize) -> Result<Option<Self>, FrameError> {
        let Some(size) = declared_size(src) else { return Ok(None) };
        if size > limit.saturating_add(MAX_HEAD) {
            return Err(FrameError::TooLarge { limit });
        }
        if missing(src) > 0 {
            return Ok(None);
        }
        src.advance(LENGTH_BYTES);
        match read::frame(src.split_to(size).freeze())? {
            // A server's frames have shorter heads than a request, so the check above lets a few bytes too many
            // through.
            frame if frame.server_payload().is_some_and(|payload| payload.len() > limit) => {
                Err(FrameError::TooLarge { limit })
            }
            frame => Ok(Some(frame)),
        }
    }

    /// Appends the frame's bytes to `dst`.
    pub fn encode(self, dst: &mut BytesMut) {
        let payload = write::put_head(self, dst);
        dst.put(payload);
    }
}

fn declared_size(src: &[u8]) -> Option<usize> {
    src.first_chunk().map(|length| u32::from_be_bytes(*length) as usize)
}

/// How many more bytes the frame at the start of `src` is known to need.
pub(crate) fn missing(src: &[u8]) -> usize {
    declared_size(src).unwrap_or(0).saturating_add(LENGTH_BYTES).saturating_sub(src.len())
}

#[cfg(test)]
mod tests;
