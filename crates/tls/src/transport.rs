//! A connection, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use rustls::Connection;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use crate::fault::explain;

/// What is written to it may wait for a flush.
#[derive(Debug)]
pub enum Transport {
    /// Without.
    Plain(TcpStream),
    /// With.
    Secure {
        /// Boxed, so that a plain session does not carry a kilobyte for it.
        stream: Box<TlsStream<TcpStream>>,
        /// Whether this is a client that has no certificate.
        anonymous: bool,
    },
}

impl Transport {
    pub(crate) fn secure(stream: impl Into<TlsStream<TcpStream>>, anonymous: bool) -> Self {
        Self::Secure { stream: Box::new(stream.into()), anonymous }
    }

    /// The certificate by which the peer was verified, in DER.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        let Self::Secure { stream, .. } = self else { return None };
        Some(stream.get_ref().1.peer_certificates()?.first()?)
    }

    /// The socket, and the state of TLS on it, in which bytes may be waiting either way.
    pub fn into_parts(self) -> (TcpStream, Option<Connection>) {
        fn widen(parts: (TcpStream, impl Into<Connection>)) -> (TcpStream, Option<Connection>) {
            (parts.0, Some(parts.1.into()))
        }
        match self {
            Self::Plain(socket) => (socket, None),
            Self::Secure { stream, .. } => match *stream {
                TlsStream::Client(stream) => widen(stream.into_inner()),
                TlsStream::Server(stream) => widen(stream.into_inner()),
            },
        }
    }
}

macro_rules! either {
    ($transport:ident.$method:ident($($argument:ident),*)) => {
        match $transport.get_mut() {
            Self::Plain(socket) => Pin::new(socket).$method($($argument),*),
            Self::Secure { stream, anonymous } => {
                Pin::new(stream).$method($($argument),*).map_err(|error| explain(error, *anonymous))
            }
        }
    };
}

impl AsyncRead for Transport {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        either!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Transport {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        either!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        either!(self.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_shutdown(cx))
    }
}
