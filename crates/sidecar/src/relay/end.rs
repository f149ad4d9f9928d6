//! One socket of a stream, and what its events have said of it.

use std::io::{self, ErrorKind};
use std::mem;
use std::net::Shutdown;
use std::time::Duration;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Registry};
use rustix::net::{RecvFlags, recv, send};
use socket2::SockRef;
use zklb_net::sys::{ResetWatch, Transport};
use zklb_net::tls::RevocationFlag;
use zklb_net::tls::rustls::Connection;
use zklb_protocols::Peer;

use crate::relay::event_loop::Context;
use crate::relay::os::{INTEREST, SEND_FLAGS, has_unsent};
use crate::relay::tls::Tls;

/// Closing an end resets its peer, unless its stream has ended in order, so that no cut stream passes for a complete
/// one. The socket is set for that before any byte passes, since a process that is killed runs no code.
pub(crate) struct End {
    pub(crate) socket: TcpStream,
    tls: Option<Box<Tls>>,
    pub(crate) readable: bool,
    pub(crate) writable: bool,
    /// Set once the input has an end or urgent data in it. A short read stops before either, and a
    /// splice never gets past the second.
    pub(crate) has_eof_or_urgent: bool,
    /// Set once the stream has ended in order, so that closing the socket resets nobody.
    pub(crate) ends_in_order: bool,
    /// Whether the socket is set to reset its peer when it is closed.
    resets_on_close: bool,
    has_error: bool,
    watched_for: Option<Interest>,
}

impl End {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self {
            socket,
            tls: None,
            readable: false,
            writable: false,
            has_eof_or_urgent: false,
            ends_in_order: false,
            resets_on_close: false,
            has_error: false,
            watched_for: None,
        }
    }

    pub(crate) fn from_tokio(transport: Transport) -> io::Result<Self> {
        let (socket, tls) = transport.into_parts();
        let mut end = Self::new(TcpStream::from_std(socket.into_std()?));
        tls.into_iter().for_each(|tls| end.secure(tls));
        Ok(end)
    }

    /// Goes on with TLS whose handshake has been done on its socket.
    pub(crate) fn secure(&mut self, (connection, standing): (Connection, RevocationFlag)) {
        // TLS may have read ahead, and no event would tell of that.
        self.readable = true;
        self.tls = Some(Tls::new(connection, standing).into());
    }

    /// Drops any TLS with all that it has yet to send, since its peer has gone.
    pub(crate) fn abandon_tls(&mut self) {
        self.tls = None;
    }

    /// Reads some of what has arrived, because closing a socket with unread input resets its peer.
    pub(crate) fn discard_input(&mut self) {
        let _ = recv(&self.socket, &mut vec![0; 64 * 1024][..], RecvFlags::empty());
    }

    /// Whether it has no TLS, so that its bytes can be spliced.
    pub(crate) fn is_plain(&self) -> bool {
        self.tls.is_none()
    }

    /// Has its events sent to the running job. While unread input is known to be there, more input raises
    /// no event.
    pub(crate) fn watch(&mut self, peer: Peer, cx: &Context<'_>) -> io::Result<()> {
        let wanted =
            if self.readable && !self.has_eof_or_urgent { Interest::WRITABLE } else { INTEREST };
        match self.watched_for.replace(wanted) {
            Some(old) if old == wanted => Ok(()),
            Some(_) => cx.registry.reregister(&mut self.socket, cx.token(peer), wanted),
            None => {
                self.set_reset_on_close(true);
                if let Some(tls) = &self.tls {
                    tls.standing.wake_on_revocation(&cx.reviewer());
                }
                cx.registry.register(&mut self.socket, cx.token(peer), wanted)
            }
        }
    }

    pub(crate) fn set_reset_on_close(&mut self, resets: bool) {
        if mem::replace(&mut self.resets_on_close, resets) != resets {
            let _ = SockRef::from(&self.socket).set_linger(resets.then_some(Duration::ZERO));
        }
    }

    /// Whether its peer's certificate has been revoked since the handshake.
    pub(crate) fn is_revoked(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.standing.is_revoked())
    }

    pub(crate) fn unwatch(&mut self, registry: &Registry) {
        if self.watched_for.take().is_some() {
            let _ = registry.deregister(&mut self.socket);
        }
    }

    /// Keeps the connection for a moment after this end is dropped.
    pub(crate) fn watch_for_reset(&mut self, registry: &Registry) -> Option<ResetWatch> {
        // While a duplicate is open, closing the socket does not take it off the event loop.
        self.unwatch(registry);
        self.set_reset_on_close(!self.ends_in_order);
        ResetWatch::new(&self.socket)
    }

    pub(crate) fn note(&mut self, event: &Event) {
        self.readable |= event.is_readable();
        self.writable |= event.is_writable();
        self.has_eof_or_urgent |= event.is_read_closed() || event.is_priority();
        self.has_error |= event.is_error();
    }

    /// `None` if there is nothing yet.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> Result<Option<usize>, ErrorKind> {
        if let Some(tls) = &mut self.tls {
            return tls.read(&self.socket, buffer, &mut self.readable);
        }
        let read = recv(&self.socket, &mut *buffer, RecvFlags::empty()).map(|(read, _)| read);
        // This spares the read that would find nothing.
        self.readable = read == Ok(buffer.len()) || self.has_eof_or_urgent;
        unless_blocked(read.map_err(Into::into), &mut self.readable)
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<usize, ErrorKind> {
        self.set_reset_on_close(true);
        if let Some(tls) = &mut self.tls {
            return tls.write(&self.socket, bytes, &mut self.writable);
        }
        let written = send(&self.socket, bytes, SEND_FLAGS).map_err(Into::into);
        Ok(unless_blocked(written, &mut self.writable)?.unwrap_or(0))
    }

    /// Passes what TLS holds on to the socket, as far as that has room.
    pub(crate) fn flush(&mut self) -> Result<(), ErrorKind> {
        self.tls.as_mut().map_or(Ok(()), |tls| tls.flush(&self.socket, &mut self.writable))
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.tls.as_ref().is_none_or(|tls| tls.is_flushed())
    }

    /// Whether a reset would discard bytes. If so, there is an event when that may have changed.
    pub(crate) fn has_unsent(&self) -> bool {
        !self.is_flushed() || has_unsent(&self.socket)
    }

    pub(crate) fn end_output(&mut self) {
        // Only a socket that has failed refuses, and its next event says how.
        match &mut self.tls {
            Some(tls) => {
                tls.end_output();
                let _ = self.flush();
            }
            None => drop(self.socket.shutdown(Shutdown::Write)),
        }
    }

    /// Fails once, with the error that an event has announced.
    pub(crate) fn check(&mut self) -> io::Result<()> {
        match mem::take(&mut self.has_error) {
            true => self.socket.take_error()?.map_or(Ok(()), Err),
            false => Ok(()),
        }
    }
}

/// `None` in place of "would block", which also clears `ready`.
pub(crate) fn unless_blocked<T>(
    outcome: io::Result<T>,
    ready: &mut bool,
) -> Result<Option<T>, ErrorKind> {
    match outcome.map_err(|error| error.kind()) {
        Err(ErrorKind::WouldBlock) => {
            *ready = false;
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.set_reset_on_close(!self.ends_in_order);
    }
}
