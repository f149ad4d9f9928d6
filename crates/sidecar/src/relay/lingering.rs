//! A lingering close, as web servers do it: a client's socket stays open for its input after its stream has ended.
//!
//! A client that is slow to read may still write, such as an HTTP/2 WINDOW_UPDATE. A closed socket would answer that
//! with a reset, which discards what the client has yet to read.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::Instant;

use mio::Interest;
use mio::event::Event;
use mio::net::TcpStream;
use zklb_protocols::{LINGERING_CLOSE, Peer};

use crate::relay::event_loop::{Context, Job, Next};

pub(super) struct Lingering {
    socket: TcpStream,
    until: Instant,
    is_watched: bool,
}

impl Lingering {
    /// Keeps the connection of `socket`, whose output has ended.
    pub(super) fn new(socket: &TcpStream, now: Instant) -> io::Result<Self> {
        let socket = socket.as_fd().try_clone_to_owned()?.into();
        Ok(Self { socket, until: now + LINGERING_CLOSE, is_watched: false })
    }

    fn discard_input(&mut self, cx: &mut Context<'_>) -> io::Result<Next> {
        if !self.is_watched {
            cx.registry.register(&mut self.socket, cx.token(Peer::Client), Interest::READABLE)?;
            self.is_watched = true;
        }
        match self.socket.read(cx.buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Next::Wait(Some(self.until))),
            read => Ok(if read? == 0 { Next::Done } else { Next::Again }),
        }
    }
}

impl Job for Lingering {
    fn note(&mut self, _: Peer, _: &Event) {}

    fn advance(&mut self, cx: &mut Context<'_>) -> Next {
        if cx.now >= self.until { Next::Done } else { self.discard_input(cx).unwrap_or(Next::Done) }
    }
}
