//! Driving a stream's follower over the bytes that an application reads and writes.
//!
//! None of the application's output is held here: a write reports only what the transport has taken.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};
use zklb_protocols::{Insertion, Peer, Phase};

use super::guard::StreamGuard;
use super::signals::Half;

/// Passes an acceptor's stream through its follower. The application may not be writing when a goodbye is due, so reads
/// drive the output too.
#[derive(Debug, Default)]
pub(super) struct FollowerDriver {
    /// What is left to send of the follower's own bytes.
    unsent: Option<Insertion>,
    /// What the application is to read next, once the follower has changed its input.
    unread: Insertion,
    /// Whether the client has ended its output.
    has_client_ended: bool,
    timer: Option<Pin<Box<Sleep>>>,
}

impl FollowerDriver {
    /// Whether the application has been given an end of input that the client has not sent.
    pub(super) fn has_ended_input_early(&self) -> bool {
        self.unread.ends_output && !self.has_client_ended
    }

    /// Reads the client's bytes, as the follower lets them reach the application.
    pub(super) fn poll_read(
        &mut self,
        guard: &mut StreamGuard,
        transport: &mut (impl AsyncRead + AsyncWrite + Unpin),
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        let mut read = Poll::Pending;
        if self.unread.is_empty() {
            read = Pin::new(&mut *transport).poll_read(cx, buffer)?;
            let bytes = &buffer.filled()[start..];
            if read.is_ready() && bytes.is_empty() && buffer.remaining() > 0 {
                // The client has gone by itself, so the follower must insert nothing on its behalf.
                self.has_client_ended = true;
                return Poll::Ready(Ok(()));
            }
            if !self.follow_input(guard, bytes) {
                buffer.set_filled(start);
                // The transport has registered no waker, and may have more.
                cx.waker().wake_by_ref();
                read = Poll::Pending;
            }
        }
        self.advance(guard, transport);
        if buffer.filled().len() > start || self.unread.is_empty() {
            return read.map(Ok);
        }
        if self.unread.bytes.is_empty() {
            // An application that has read the end of its input would no longer drive the goodbye.
            let phase = guard.with_follower(Instant::now().into(), |it| Some(it?.phase()));
            let is_pending = phase == Some(Phase::Finishing);
            return if is_pending { Poll::Pending } else { self.poll_sent(guard, transport) };
        }
        let length = self.unread.bytes.len().min(buffer.remaining());
        buffer.put_slice(self.unread.bytes.drain(..length).as_slice());
        Poll::Ready(Ok(()))
    }

    /// Writes the application's `bytes`, as far as the follower and the transport take them.
    pub(super) fn poll_write(
        &mut self,
        guard: &mut StreamGuard,
        transport: &mut (impl AsyncWrite + Unpin),
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        guard.note_activity(Instant::now().into());
        loop {
            ready!(self.poll_sent(guard, transport))?;
            let (consumed, last_write) = self.follow_output(guard, transport, cx, bytes);
            self.advance(guard, transport);
            if consumed > 0 && self.unread.ends_output {
                guard.wake(Half::Read);
            }
            match last_write {
                Some(outcome) if consumed == 0 => return outcome,
                // An insertion has taken the place of the bytes, so they are offered again.
                None if consumed == 0 && !bytes.is_empty() => {}
                _ => return Poll::Ready(Ok(consumed)),
            }
        }
    }

    /// Ready once none of the follower's own bytes are left to send.
    pub(super) fn poll_sent(
        &mut self,
        guard: &StreamGuard,
        transport: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        let Some(Insertion { bytes, ends_output }) = &mut self.unsent else {
            return Poll::Ready(Ok(()));
        };
        let waker = guard.waker_of_both();
        let cx = &mut Context::from_waker(&waker);
        let mut transport = Pin::new(transport);
        while !bytes.is_empty() {
            match ready!(transport.as_mut().poll_write(cx, bytes))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(bytes.drain(..written)),
            }
        }
        ready!(if *ends_output { transport.poll_shutdown(cx) } else { transport.poll_flush(cx) })?;
        self.unsent = None;
        Poll::Ready(Ok(()))
    }

    /// Returns whether the application gets `bytes` as they are. Whatever else it is to get is left in `unread`.
    fn follow_input(&mut self, guard: &mut StreamGuard, bytes: &[u8]) -> bool {
        let now = Instant::now().into();
        if !bytes.is_empty() {
            guard.note_activity(now);
        }
        guard.with_follower(now, |follower| {
            let Some(follower) = follower else { return true };
            let mut is_unchanged = bytes.is_empty();
            follower.pass(Peer::Client, bytes, now, |passed, insertion| {
                if passed.len() == bytes.len() && self.unread.is_empty() {
                    is_unchanged = true;
                } else {
                    self.unread.bytes.extend_from_slice(passed);
                }
                self.unread.append(insertion);
                passed.len()
            });
            is_unchanged
        })
    }

    /// Returns how many of `bytes` are consumed, and the outcome of the last write to the transport.
    fn follow_output(
        &mut self,
        guard: &mut StreamGuard,
        transport: &mut (impl AsyncWrite + Unpin),
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> (usize, Option<Poll<io::Result<usize>>>) {
        let now = Instant::now().into();
        let mut last_write = None;
        let mut send = |passed: &[u8], mut insertion: Insertion| {
            let mut written = 0;
            if !passed.is_empty() && self.unsent.is_none() {
                // In one write, so that a client cannot act on a reply before it has the goodbye behind it.
                let transport = Pin::new(&mut *transport);
                let outcome = match &insertion.bytes[..] {
                    [] => transport.poll_write(cx, passed),
                    own => transport.poll_write_vectored(cx, &[passed, own].map(IoSlice::new)),
                };
                if let Poll::Ready(Ok(count)) = outcome {
                    written = count;
                }
                last_write = Some(outcome);
            }
            if written >= passed.len() && !insertion.is_empty() {
                insertion.bytes.drain(..written - passed.len());
                self.unsent.get_or_insert_default().append(insertion);
            }
            written.min(passed.len())
        };
        let consumed = guard.with_follower(now, |follower| match follower {
            Some(follower) => follower.pass(Peer::Server, bytes, now, &mut send),
            None => send(bytes, Insertion::default()),
        });
        (consumed, last_write)
    }

    /// Sends any goodbye that is due as far as it can, and has the stream's tasks woken when there is more to do.
    fn advance(&mut self, guard: &mut StreamGuard, transport: &mut (impl AsyncWrite + Unpin)) {
        let now = Instant::now().into();
        let deadlines = guard.with_follower(now, |follower| {
            let follower = follower?;
            follower.pass(Peer::Server, &[], now, |_, insertion| {
                self.unsent.get_or_insert_default().append(insertion);
                0
            });
            let input = follower.insertion_due_at(Peer::Client);
            let output = follower.insertion_due_at(Peer::Server);
            Some([input, output, follower.closes_at()])
        });
        // The application meets any error at its next read or write.
        let _ = self.poll_sent(guard, transport);
        let Some(deadlines @ [input_due_at, _, closes_at]) = deadlines else { return };
        let is_due = |at: Option<_>| at.is_some_and(|at| at <= now);
        if is_due(input_due_at) && !self.has_client_ended
            || is_due(closes_at) && !self.unread.ends_output
        {
            self.unread.ends_output |= is_due(closes_at);
            guard.wake(Half::Read);
        }
        if let Some(at) = deadlines.into_iter().flatten().filter(|at| *at > now).min() {
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(at.into())));
            timer.as_mut().reset(at.into());
            let waker = guard.waker_of_both();
            if timer.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
                waker.wake();
            }
        }
    }
}

#[cfg(test)]
mod tests;
