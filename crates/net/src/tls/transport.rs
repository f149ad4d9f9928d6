//! A connection, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use rustls::Connection;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::TlsStream;

use super::fault::{explain, fault};
use super::revocation::{OpenPeers, RevocationFlag};

/// A socket `S`, with or without TLS. What is written to it may wait for a flush.
#[derive(Debug)]
pub enum Transport<S> {
    /// Without TLS.
    Plain(S),
    /// With TLS.
    Secure {
        /// Boxed, so that a plain session does not carry a kilobyte for it.
        stream: Box<TlsStream<S>>,
        /// Whether this is a client that has no certificate.
        anonymous: bool,
        /// Once this flag is set, every read and write fails.
        revocation: RevocationFlag,
    },
}

impl<S> Transport<S> {
    pub(crate) fn secure(
        stream: impl Into<TlsStream<S>>,
        anonymous: bool,
        peers: &OpenPeers,
    ) -> Self {
        let stream = Box::new(stream.into());
        let revocation = peers.add(stream.get_ref().1.peer_certificates());
        Self::Secure { stream, anonymous, revocation }
    }

    /// The certificate by which the peer was verified, in DER.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        let Self::Secure { stream, .. } = self else { return None };
        Some(stream.get_ref().1.peer_certificates()?.first()?)
    }

    /// The socket.
    pub fn socket(&self) -> &S {
        match self {
            Self::Plain(socket) => socket,
            Self::Secure { stream, .. } => stream.get_ref().0,
        }
    }

    /// The socket, and the state of TLS on it, in which bytes may be waiting either way.
    pub fn into_parts(self) -> (S, Option<(Connection, RevocationFlag)>) {
        fn widen<S>((socket, tls): (S, impl Into<Connection>)) -> (S, Connection) {
            (socket, tls.into())
        }
        match self {
            Self::Plain(socket) => (socket, None),
            Self::Secure { stream, revocation, .. } => {
                let (socket, connection) = match *stream {
                    TlsStream::Client(stream) => widen(stream.into_inner()),
                    TlsStream::Server(stream) => widen(stream.into_inner()),
                };
                (socket, Some((connection, revocation)))
            }
        }
    }
}

macro_rules! either {
    ($transport:ident.$method:ident($($argument:ident),*)) => {
        match $transport.get_mut() {
            Self::Plain(socket) => Pin::new(socket).$method($($argument),*),
            Self::Secure { revocation, .. } if revocation.is_revoked() => {
                Poll::Ready(Err(fault("its certificate has been revoked")))
            }
            Self::Secure { stream, anonymous, .. } => {
                Pin::new(stream).$method($($argument),*).map_err(|error| explain(error, *anonymous))
            }
        }
    };
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Transport<S> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Self::Secure { revocation, .. } = &*self {
            revocation.wake_on_revocation(cx.waker());
        }
        either!(self.poll_read(cx, buffer))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Transport<S> {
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
