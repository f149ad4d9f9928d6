//! The stream that an application reads and writes.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf, copy, sink};
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};
use zklb_log::access::Volume;
use zklb_net::sys::{Transport, reset_on_close, spawn};
use zklb_protocols::LINGERING_CLOSE;

use super::departure::FollowerDriver;
use super::guard::{CutFlag, StreamGuard};
use super::signals::Half;

/// A connection from an [`Acceptor`](crate::Acceptor), which counts as load until it is dropped.
///
/// If the server cuts it off, at the drain timeout or at the end of an active server's term, its reads and
/// writes fail with [`ErrorKind::ConnectionAborted`], and dropping it resets the peer.
#[derive(Debug)]
pub struct Stream {
    /// Dropped first, so that a stream which is seen to be closed no longer counts.
    guard: StreamGuard,
    socket: Socket,
    peer: SocketAddr,
    /// Set if the server has a protocol in which to ask the client to leave.
    driver: Option<Box<FollowerDriver>>,
}

/// A stream's transport. If the stream was cut off, dropping this resets the peer, so that a partial answer is not
/// taken for a whole one.
#[derive(Debug)]
struct Socket {
    /// `None` only during the drop, once a lingering close has taken it.
    transport: Option<Transport>,
    cut: CutFlag,
    /// Set if the application has been given an end of input although the client has not hung up.
    lingers: bool,
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(transport) = self.transport.as_ref().filter(|_| self.cut.is_set()) {
            reset_on_close(transport.socket());
        } else if self.lingers
            && Handle::try_current().is_ok()
            && let Some(transport) = self.transport.take()
        {
            spawn(linger(transport));
        }
    }
}

/// A lingering close. A client that is slow to read may still write, and a closed socket would answer that with a
/// reset, which discards what the client has yet to read.
async fn linger(mut transport: Transport) {
    let until_hung_up = async {
        let _ = transport.shutdown().await;
        copy(&mut transport, &mut sink()).await
    };
    let _ = timeout(LINGERING_CLOSE, until_hung_up).await;
}

struct Parts<'a> {
    guard: &'a mut StreamGuard,
    transport: &'a mut Transport,
    driver: Option<&'a mut FollowerDriver>,
}

impl Parts<'_> {
    /// Runs `io` on the transport once any request to leave that is under way has been sent.
    fn after_departure<T>(
        self,
        io: impl FnOnce(Pin<&mut Transport>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let Some(driver) = self.driver {
            ready!(driver.poll_sent(self.guard, self.transport))?;
        }
        io(Pin::new(self.transport))
    }
}

impl Stream {
    pub(super) fn new(transport: Transport, peer: SocketAddr, guard: StreamGuard) -> Self {
        let socket = Socket { transport: Some(transport), cut: guard.cut_flag(), lingers: false };
        let driver = guard.has_follower().then(Box::default);
        Self { guard, socket, peer, driver }
    }

    /// The client's address.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// Under mutual TLS, the client's verified certificate in DER.
    pub fn client_certificate(&self) -> Option<&[u8]> {
        self.socket.transport.as_ref()?.peer_certificate()
    }

    /// On an active/standby server, the term of the leadership that admitted the stream, as a fencing token.
    pub fn term(&self) -> Option<u64> {
        self.guard.term()
    }

    /// A future that completes when the server would like this stream to end: it drains, is over its cap, or has
    /// more than its share. It also completes when the stream is cut off or dropped.
    ///
    /// End the stream as its protocol does so politely, such as by an HTTP/2 GOAWAY, and its client connects to
    /// another server. A stream on which this is never called is never asked, unless the server has a
    /// [protocol](crate::Builder::stream_protocol) to ask in by itself.
    pub fn asked_to_leave(&self) -> impl Future<Output = ()> + Send + use<> {
        self.guard.asked_to_leave()
    }

    #[cfg(feature = "tonic")]
    pub(super) fn local_addr(&self) -> Option<SocketAddr> {
        self.socket.transport.as_ref()?.socket().local_addr().ok()
    }

    /// Runs `io` unless the stream is cut off. A task that has to wait is woken by a cut too.
    fn poll_uncut<T>(
        &mut self,
        half: Half,
        cx: &mut Context<'_>,
        io: impl FnOnce(Parts<'_>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let Self { guard, socket, driver, .. } = self;
        if let Some(transport) = socket.transport.as_mut().filter(|_| !guard.is_cut()) {
            let driver = driver.as_deref_mut();
            // This registration comes before the I/O, because a goodbye that is being sent waits on the wakers of both
            // halves.
            if driver.is_some() {
                guard.wake_on_cut(half, cx.waker());
            }
            if let ready @ Poll::Ready(_) = io(Parts { guard, transport, driver }, cx) {
                return ready;
            }
            guard.wake_on_cut(half, cx.waker());
            if !guard.is_cut() {
                return Poll::Pending;
            }
        }
        self.guard.confirm_cut();
        Poll::Ready(Err(io::Error::new(
            ErrorKind::ConnectionAborted,
            "the server has stopped, or no longer leads",
        )))
    }

    /// Like [`Self::poll_uncut`] for a write, whose bytes it counts.
    fn poll_written(
        &mut self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Parts<'_>, &mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let written = ready!(self.poll_uncut(Half::Write, cx, write))?;
        self.guard.count_bytes(Volume::outgoing(written));
        Poll::Ready(Ok(written))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let before = buffer.filled().len();
        let read = this.poll_uncut(Half::Read, cx, |Parts { guard, transport, driver }, cx| {
            if let Some(driver) = driver {
                return driver.poll_read(guard, transport, cx, buffer);
            }
            let read = Pin::new(transport).poll_read(cx, buffer);
            if read.is_ready() {
                guard.note_activity(Instant::now().into());
            }
            read
        });
        this.guard.count_bytes(Volume::incoming(buffer.filled().len() - before));
        if buffer.filled().len() > before {
            this.guard.note_client_sent();
        }
        this.socket.lingers = this.driver.as_ref().is_some_and(|it| it.has_ended_input_early());
        read
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().poll_written(cx, |Parts { guard, transport, driver }, cx| {
            if let Some(driver) = driver {
                return driver.poll_write(guard, transport, cx, bytes);
            }
            guard.note_activity(Instant::now().into());
            Pin::new(transport).poll_write(cx, bytes)
        })
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if !self.is_write_vectored() {
            return self
                .poll_write(cx, slices.iter().find(|it| !it.is_empty()).map_or(&[], |it| it));
        }
        self.get_mut().poll_written(cx, |Parts { guard, transport, .. }, cx| {
            guard.note_activity(Instant::now().into());
            Pin::new(transport).poll_write_vectored(cx, slices)
        })
    }

    fn is_write_vectored(&self) -> bool {
        self.driver.is_none()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut()
            .poll_uncut(Half::Write, cx, |parts, cx| parts.after_departure(|io| io.poll_flush(cx)))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_uncut(Half::Write, cx, |parts, cx| {
            parts.after_departure(|io| io.poll_shutdown(cx))
        }))?;
        this.guard.note_server_ended();
        Poll::Ready(Ok(()))
    }
}
