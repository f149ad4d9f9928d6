//! The stream that an application reads and writes.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::WaitForCancellationFutureOwned;
use zklb_registry::Address;
use zklb_zk::sys::Transport;

use super::liveness::ServerLife;
use crate::placement::Placer;
use crate::placement::claim::Claim;

/// A connection from a [`Connector`](crate::Connector), whose picks count it until it is dropped.
///
/// If its server leaves ZooKeeper and then fails a direct check, its writes fail with
/// [`ErrorKind::ConnectionAborted`], and so does a read that would have to wait.
pub struct Stream {
    guard: StreamGuard,
    transport: Transport,
    /// What a forwarder's program has sent along with the welcome.
    greeting: Bytes,
    /// One for each [`Half`], made when that first has to wait.
    deaths: [Option<Pin<Box<WaitForCancellationFutureOwned>>>; 2],
}

/// The two halves of a stream may be polled by different tasks.
#[derive(PartialEq)]
enum Half {
    Read,
    Write,
}

/// A stream counts on its server until this is dropped.
pub struct StreamGuard {
    pub(super) claim: Claim,
    pub(super) life: Arc<ServerLife>,
    /// Keeps the checks of its server going once the connector is dropped.
    pub(super) _placer: Arc<Placer>,
}

impl StreamGuard {
    /// Whether its server has been found dead.
    pub fn is_cut(&self) -> bool {
        self.life.is_dead()
    }
}

impl Stream {
    pub(super) fn new(transport: Transport, greeting: Bytes, guard: StreamGuard) -> Self {
        Self { guard, transport, greeting, deaths: [None, None] }
    }

    /// The server that it is on.
    pub fn server(&self) -> &Address {
        &self.guard.claim.server
    }

    /// Splits the stream into its guard, its transport and the bytes already read from the server.
    // For the relay of `zklb-sidecar`, which drives sockets outside tokio.
    #[doc(hidden)]
    pub fn into_parts(self) -> (StreamGuard, Transport, Bytes) {
        (self.guard, self.transport, self.greeting)
    }

    /// Runs `io` unless the server is dead. A task that has to wait is woken by its death too.
    fn poll_alive<T>(
        &mut self,
        half: Half,
        cx: &mut Context<'_>,
        io: impl FnOnce(Pin<&mut Transport>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        // What a server sent before it went, its end of input too, can still be read.
        if half == Half::Read || !self.guard.is_cut() {
            if let ready @ Poll::Ready(_) = io(Pin::new(&mut self.transport), cx) {
                return ready;
            }
            // Polling a token takes its lock, so each half has a token of its own.
            let own_token = || Box::pin(self.guard.life.died.child_token().cancelled_owned());
            std::task::ready!(
                self.deaths[half as usize].get_or_insert_with(own_token).as_mut().poll(cx)
            );
        }
        let cause = format!("{} has left the directory and fails a check", self.server());
        Poll::Ready(Err(io::Error::new(ErrorKind::ConnectionAborted, cause)))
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
            buffer.put_slice(&this.greeting.split_to(buffer.remaining().min(this.greeting.len())));
            return Poll::Ready(Ok(()));
        }
        this.poll_alive(Half::Read, cx, |io, cx| io.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_alive(Half::Write, cx, |io, cx| io.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_alive(Half::Write, cx, |io, cx| io.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.transport.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_alive(Half::Write, cx, AsyncWrite::poll_flush)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_alive(Half::Write, cx, AsyncWrite::poll_shutdown)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("server", self.server()).finish_non_exhaustive()
    }
}
