//! The names of `tls.rs` in a build without TLS. Its settings cannot be constructed there, so callers need no `cfg`.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// This type has no values in a build without TLS.
#[derive(Clone, Debug)]
pub enum ClientTls {}

/// This type has no values in a build without TLS.
#[derive(Clone, Debug)]
pub enum ServerTls {}

/// This cannot be called, because its settings cannot be constructed.
pub async fn connect<S>(tls: &ClientTls, _host: &str, _socket: S) -> io::Result<Transport<S>> {
    match *tls {}
}

/// This cannot be called, because its settings cannot be constructed.
pub async fn accept<S>(
    tls: &ServerTls,
    _: &[&str],
    _: S,
    _: impl FnOnce(io::Error),
) -> Option<Transport<S>> {
    match *tls {}
}

/// This cannot be called, because its settings cannot be constructed.
pub fn authenticates_clients(tls: &ServerTls) -> bool {
    match *tls {}
}

/// Always false, since no error can come from TLS.
pub fn is_tls_fault(_: &io::Error) -> bool {
    false
}

/// A connection.
#[derive(Debug)]
pub enum Transport<S> {
    /// Without TLS.
    Plain(S),
}

impl<S: Unpin> Transport<S> {
    /// Always `None`, since no peer has a certificate.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        None
    }

    /// The socket.
    pub fn socket(&self) -> &S {
        let Self::Plain(socket) = self;
        socket
    }

    fn pinned(self: Pin<&mut Self>) -> Pin<&mut S> {
        let Self::Plain(socket) = self.get_mut();
        Pin::new(socket)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Transport<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.pinned().poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Transport<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.pinned().poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.pinned().poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.pinned().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.pinned().poll_shutdown(cx)
    }
}
