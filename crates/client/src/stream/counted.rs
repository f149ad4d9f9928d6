//! The stream that an application reads and writes.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;
use tokio_util::sync::WaitForCancellationFutureOwned;
use zklb_balance::StreamEvent;
use zklb_log::access::Volume;
use zklb_net::Keepalive;
use zklb_net::sys::{ResetWatch, Transport, set_keepalive};
use zklb_registry::Address;

use super::guard::StreamGuard;
use crate::discovery::open_streams::SharedTransport;

/// A connection from a [`Connector`](crate::Connector), whose picks count it until it is dropped.
///
/// If its server leaves ZooKeeper and is then found dead, its writes fail with
/// [`ErrorKind::ConnectionAborted`], and so does a read that would have to wait.
pub struct Stream {
    guard: StreamGuard,
    /// Locks are taken in the order roster, open streams, transport. The guard takes the first two, so this one is
    /// never held across a call of the guard.
    transport: SharedTransport,
    /// What a forwarder's program has sent along with the welcome.
    greeting: Bytes,
    /// One for each [`Half`], made when that first has to wait.
    news: [Option<Pin<Box<WaitForCancellationFutureOwned>>>; 2],
    /// Whether the last read found nothing.
    awaits_input: bool,
    keepalive: Keepalive,
    /// Set once its own connection has shown that the server is gone.
    is_severed: bool,
}

/// The two halves of a stream may be polled by different tasks.
#[derive(PartialEq)]
enum Half {
    Read,
    Write,
}

impl Stream {
    pub(super) fn new(transport: SharedTransport, greeting: Bytes, guard: StreamGuard) -> Self {
        Self {
            guard,
            transport,
            greeting,
            news: [None, None],
            awaits_input: false,
            keepalive: Keepalive::default(),
            is_severed: false,
        }
    }

    /// The server that it is on.
    pub fn server(&self) -> &Address {
        &self.guard.claim.server
    }

    /// A future that completes when the stream should be closed at a good moment and opened again, because its server
    /// has more than its share or drains. Only an observed program's streams are asked this way.
    ///
    /// A stream is never asked unless this has been called. Needs a tokio runtime.
    pub fn asked_to_leave(&self) -> impl Future<Output = ()> + Send + use<> {
        self.guard.asked_to_leave()
    }

    /// Runs `io` unless the server is dead. A task that has to wait is woken by news of the server too.
    fn poll_alive<T>(
        &mut self,
        half: Half,
        cx: &mut Context<'_>,
        io: impl FnOnce(Pin<&mut Transport>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        // What a server sent before it went, its end of input too, can still be read.
        if half == Half::Read || !self.is_dead() {
            let polled = io(Pin::new(&mut self.transport.lock()), cx);
            if half == Half::Read {
                self.awaits_input = polled.is_pending();
            }
            if polled.is_pending() {
                self.wake_on_news(half, cx);
            }
            self.update_keepalive();
            match polled {
                Poll::Ready(Err(error)) if self.guard.failed(error.kind()) => {
                    self.is_severed = true
                }
                Poll::Pending if self.is_dead() => {}
                polled => return polled,
            }
        }
        let cause = format!("{} has left the directory and fails a check", self.server());
        Poll::Ready(Err(io::Error::new(ErrorKind::ConnectionAborted, cause)))
    }

    /// Runs `io` on the output unless the server is dead, and notes `event` if that succeeds.
    fn poll_output<T>(
        &mut self,
        event: StreamEvent,
        cx: &mut Context<'_>,
        io: impl FnOnce(Pin<&mut Transport>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let began = Instant::now();
        let done = ready!(self.poll_alive(Half::Write, cx, io))?;
        self.guard.note(event, began.into());
        Poll::Ready(Ok(done))
    }

    /// Runs `write` unless the server is dead, and counts its bytes.
    fn poll_written(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut Transport>, &mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.poll_output(StreamEvent::Sent, cx, write))?;
        self.guard.count_bytes(Volume::incoming(written));
        Poll::Ready(Ok(written))
    }

    fn is_dead(&self) -> bool {
        self.is_severed || self.guard.is_cut()
    }

    fn wake_on_news(&mut self, half: Half, cx: &mut Context<'_>) {
        let news = &mut self.news[half as usize];
        let status = &self.guard.status;
        while news.get_or_insert_with(|| Box::pin(status.next_news())).as_mut().poll(cx).is_ready()
        {
            *news = None;
        }
    }

    fn update_keepalive(&mut self) {
        let wanted = Keepalive::new(None, self.guard.keepalive_trigger(), self.awaits_input);
        if mem::replace(&mut self.keepalive, wanted) != wanted {
            self.is_severed |= !set_keepalive(self.transport.lock().socket(), wanted);
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if !this.greeting.is_empty() {
            let greeting = this.greeting.split_to(buffer.remaining().min(this.greeting.len()));
            this.guard.count_bytes(Volume::outgoing(greeting.len()));
            buffer.put_slice(&greeting);
            return Poll::Ready(Ok(()));
        }
        let room = buffer.remaining();
        ready!(this.poll_alive(Half::Read, cx, |io, cx| io.poll_read(cx, buffer)))?;
        let now = Instant::now().into();
        if buffer.remaining() < room {
            this.guard.count_bytes(Volume::outgoing(room - buffer.remaining()));
            this.guard.note(StreamEvent::Received, now);
        } else if room > 0 {
            this.guard.note(StreamEvent::ServerEnded, now);
        }
        // An application that has read an error as a rule reads no further, and so never meets the reset behind it.
        let opening = &this.guard.opening;
        if !opening.has_client_ended()
            && opening.awaits_reset(now)
            && this.transport.lock().socket().peer_addr().is_err()
        {
            this.guard.note(StreamEvent::Reset, now);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_written(cx, |io, cx| io.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_written(cx, |io, cx| io.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.transport.lock().is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_alive(Half::Write, cx, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_output(StreamEvent::ClientEnded, cx, AsyncWrite::poll_shutdown)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.guard.before_close(|| {
            // A TLS server may answer an end that comes with no `close_notify` by a reset, which is no fault of its own.
            let transport = self.transport.lock();
            matches!(*transport, Transport::Plain(_))
                .then(|| ResetWatch::new(transport.socket()))?
        });
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("server", self.server()).finish_non_exhaustive()
    }
}
