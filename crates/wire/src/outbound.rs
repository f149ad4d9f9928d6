//! The write buffer of a link. It gathers frames, so that many leave in one system call.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::AsyncWrite;
use tokio_util::io::poll_write_buf;

use crate::codec::write::put_head;
use crate::frame::Frame;

/// A payload up to this size is copied beside its head, which costs less than another `iovec`.
const COPY_UP_TO: usize = 1024;
/// The buffer's initial size, which saves a batch of small frames its first few reallocations.
const FIRST_CAPACITY: usize = 256;

/// The bytes that wait to be written: first those of `sealed`, then those of `open`. Small frames are appended to
/// `open`. A large payload is not copied, but becomes a chunk of its own in `sealed`. An empty buffer holds no memory.
#[derive(Debug, Default)]
pub(crate) struct Outbound {
    sealed: VecDeque<Bytes>,
    open: BytesMut,
    len: usize,
}

impl Outbound {
    pub(crate) fn push(&mut self, frame: Frame) {
        if self.open.capacity() == 0 {
            self.open.reserve(FIRST_CAPACITY);
        }
        let before = self.open.len();
        let payload = put_head(frame, &mut self.open);
        self.len += self.open.len() - before;
        self.push_bytes(payload);
    }

    pub(crate) fn push_bytes(&mut self, payload: Bytes) {
        self.len += payload.len();
        if payload.len() <= COPY_UP_TO {
            self.open.put(payload);
        } else {
            self.sealed.extend([self.open.split().freeze(), payload]);
        }
    }

    /// Makes one write, and returns its size.
    pub(crate) fn poll_write(
        &mut self,
        stream: Pin<&mut impl AsyncWrite>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        if !self.sealed.is_empty() {
            return poll_write_buf(stream, cx, self);
        }
        // A plain `send` is cheaper than a `writev` of one slice.
        let count = ready!(stream.poll_write(cx, &self.open))?;
        self.advance(count);
        Poll::Ready(Ok(count))
    }
}

impl Buf for Outbound {
    fn remaining(&self) -> usize {
        self.len
    }

    fn chunk(&self) -> &[u8] {
        self.sealed.front().map_or(&self.open, |chunk| chunk)
    }

    fn chunks_vectored<'a>(&'a self, dst: &mut [IoSlice<'a>]) -> usize {
        let chunks = self.sealed.iter().map(|chunk| &chunk[..]).chain([&self.open[..]]);
        let mut filled = 0;
        for (slot, chunk) in dst.iter_mut().zip(chunks.filter(|chunk| !chunk.is_empty())) {
            *slot = IoSlice::new(chunk);
            filled += 1;
        }
        filled
    }

    fn advance(&mut self, mut count: usize) {
        self.len -= count;
        if self.len == 0 {
            *self = Self::default();
            return;
        }
        while let Some(chunk) = self.sealed.pop_front_if(|chunk| chunk.len() <= count) {
            count -= chunk.len();
        }
        match self.sealed.front_mut() {
            Some(chunk) => chunk.advance(count),
            None => self.open.advance(count),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_payload_is_shared_and_nothing_is_kept_once_it_has_left() {
        let payload = Bytes::from(vec![7; 5000]);
        let mut outbound = Outbound::default();
        outbound.push(Frame::Push(payload.clone()));
        outbound.push(Frame::Ping);

        outbound.advance(5);
        assert_eq!(outbound.chunk().as_ptr(), payload.as_ptr());
        outbound.advance(5000);
        assert_eq!(outbound.chunk(), b"\0\0\0\x01\x09");
        outbound.advance(5);
        assert_eq!((outbound.sealed.capacity(), outbound.open.capacity()), (0, 0));
    }
}
