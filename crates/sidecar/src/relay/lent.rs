//! Using a stream's socket on the tokio runtime, while its relay is off the event loop.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::relay::end::End;

/// An [`End`] as an asynchronous socket, with any TLS that it has.
pub(crate) struct Lent<'a> {
    /// Another descriptor of the same socket, by which the runtime learns when that is ready.
    readiness: TcpStream,
    end: &'a mut End,
}

impl<'a> Lent<'a> {
    /// The end must not be [watched](End::unwatch).
    pub(crate) fn new(end: &'a mut End) -> io::Result<Self> {
        let duplicate = end.socket.as_fd().try_clone_to_owned()?;
        Ok(Self { readiness: TcpStream::from_std(duplicate.into())?, end })
    }

    /// Makes `attempt` until it has an outcome, at first and then whenever the socket is ready. TLS can have one
    /// before.
    fn poll<T>(
        &mut self,
        interest: Interest,
        cx: &mut Context<'_>,
        mut attempt: impl FnMut(&mut End) -> Result<Option<T>, ErrorKind>,
    ) -> Poll<io::Result<T>> {
        let mut attempt = || Ok(attempt(self.end)?.ok_or(ErrorKind::WouldBlock)?);
        let mut outcome: io::Result<T> = attempt();
        while outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            ready!(match interest {
                Interest::READABLE => self.readiness.poll_read_ready(cx),
                _ => self.readiness.poll_write_ready(cx),
            })?;
            outcome = self.readiness.try_io(interest, &mut attempt);
        }
        Poll::Ready(outcome)
    }
}

/// TLS may have read ahead, and no event would tell the event loop of that.
impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.end.readable = true;
    }
}

impl AsyncRead for Lent<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = ready!(
            self.poll(Interest::READABLE, cx, |end| end.read(buffer.initialize_unfilled()))
        )?;
        buffer.advance(read);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Lent<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(Interest::WRITABLE, cx, |end| {
            Ok(Some(end.write(bytes)?).filter(|written| *written > 0 || bytes.is_empty()))
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(Interest::WRITABLE, cx, |end| {
            end.flush().map(|()| end.is_flushed().then_some(()))
        })
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end.end_output();
        Poll::Ready(Ok(()))
    }
}
