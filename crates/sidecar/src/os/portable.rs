//! What the sidecars do on systems other than Linux: bulk is copied, and nothing can be observed.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use mio::Interest;
use mio::net::TcpStream;
use rustix::net::SendFlags;
use socket2::{Domain, Socket, Type};

use crate::census;

pub(crate) const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE);
pub(crate) const SEND_FLAGS: SendFlags = SendFlags::empty();

pub(crate) fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

pub(crate) fn acknowledge(_: &TcpStream) {}

pub(crate) fn has_unsent(_: &TcpStream) -> bool {
    false
}

pub(crate) fn churn() -> Option<String> {
    None
}

pub(crate) fn sockets_on_port(_: u16) -> io::Result<Vec<census::Socket>> {
    Err(io::Error::new(ErrorKind::Unsupported, "that needs Linux; forward to the program instead"))
}

/// There is never one to borrow.
pub(crate) enum Pipe {}

impl Pipe {
    pub(crate) fn borrow() -> Option<Self> {
        None
    }

    pub(crate) fn is_empty(&self) -> bool {
        match *self {}
    }

    pub(crate) fn fill(&mut self, _: &TcpStream) -> io::Result<usize> {
        match *self {}
    }

    pub(crate) fn drain(&mut self, _: &TcpStream) -> io::Result<()> {
        match *self {}
    }
}
