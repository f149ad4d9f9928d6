//! Putting the request to leave among the bytes that an application writes.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};
use zklb_wire::{Departure, Follower, Phase};
use zklb_zk::sys::Transport;

use super::guard::StreamGuard;

/// The application may not be writing when the request is due, so reads drive this too.
#[derive(Debug, Default)]
pub(super) struct Departing {
    /// What is left to send.
    unsent: Option<Departure>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Departing {
    /// Sends the request as far as it can if it is due, and has the stream's tasks woken when there is more to do.
    pub(super) fn advance(&mut self, guard: &mut StreamGuard, transport: &mut Transport) {
        // The application meets any error at its next read or write.
        if !matches!(self.poll_sent(guard, transport), Poll::Ready(Ok(()))) {
            return;
        }
        let now = Instant::now().into();
        let due_at = guard.with_follower(now, |follower| {
            let follower = follower?;
            self.unsent = follower.depart(now);
            follower.due_at().filter(|at| *at > now)
        });
        if let Some(at) = due_at.map(Instant::from) {
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(at)));
            timer.as_mut().reset(at);
            let waker = guard.waker_of_both();
            if timer.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
                waker.wake();
            }
        }
        let _ = self.poll_sent(guard, transport);
    }

    /// Ready once nothing of the request is left to send.
    pub(super) fn poll_sent(
        &mut self,
        guard: &StreamGuard,
        transport: &mut Transport,
    ) -> Poll<io::Result<()>> {
        let Some(Departure { bytes, ends_output }) = &mut self.unsent else {
            return Poll::Ready(Ok(()));
        };
        let (waker, mut transport) = (guard.waker_of_both(), Pin::new(transport));
        let cx = &mut Context::from_waker(&waker);
        while !bytes.is_empty() {
            match ready!(transport.as_mut().poll_write(cx, bytes))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => bytes.advance(written),
            }
        }
        ready!(if *ends_output { transport.poll_shutdown(cx) } else { transport.poll_flush(cx) })?;
        self.unsent = None;
        Poll::Ready(Ok(()))
    }

    /// Reads the client's bytes, less those that may no longer reach the application.
    pub(super) fn poll_read(
        &mut self,
        guard: &mut StreamGuard,
        transport: &mut Transport,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (start, now) = (buffer.filled().len(), Instant::now().into());
        let mut read = Pin::new(&mut *transport).poll_read(cx, buffer);
        if let bytes @ [_, ..] = &buffer.filled()[start..] {
            guard.note_activity(now);
            if !guard
                .with_follower(now, |follower| follower.is_none_or(|it| it.follow_client(bytes)))
            {
                buffer.set_filled(start);
                cx.waker().wake_by_ref();
                read = Poll::Pending;
            }
        }
        self.advance(guard, transport);
        read
    }

    /// Writes the application's `bytes`, or those of them that come before the request.
    pub(super) fn poll_write(
        &mut self,
        guard: &mut StreamGuard,
        transport: &mut Transport,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let now = Instant::now().into();
        guard.note_activity(now);
        let before_request = |follower: Option<&mut Follower>| match follower {
            Some(follower) if follower.phase() == Phase::Closed => None,
            Some(follower) if follower.due_at().is_some() => {
                Some(follower.clone().follow(bytes, now))
            }
            _ => Some(bytes.len()),
        };
        ready!(self.poll_sent(guard, transport))?;
        if guard.with_follower(now, before_request) == Some(0) {
            self.advance(guard, transport);
        }
        ready!(self.poll_sent(guard, transport))?;
        let Some(limit) = guard.with_follower(now, before_request) else {
            return Poll::Ready(Ok(bytes.len()));
        };
        let written = ready!(Pin::new(&mut *transport).poll_write(cx, &bytes[..limit]))?;
        guard.with_follower(now, |follower| follower.map(|it| it.follow_sent(&bytes[..written])));
        self.advance(guard, transport);
        Poll::Ready(Ok(written))
    }
}
