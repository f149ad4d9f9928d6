//! What the relay does on systems other than Linux, where bulk is copied.

use std::io::{self};
use std::net::SocketAddr;

use mio::Interest;
use mio::net::TcpStream;
use rustix::net::{RecvFlags, SendFlags};
use socket2::{Domain, Socket, Type};

pub(crate) const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE);
pub(crate) const SEND_FLAGS: SendFlags = SendFlags::empty();
pub(crate) const RECEIVE_FLAGS: RecvFlags = RecvFlags::empty();

pub(crate) fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

pub(crate) fn acknowledge(_: &TcpStream) {}

pub(crate) fn has_unsent(_: &TcpStream) -> bool {
    false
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

    pub(crate) fn begin_with(&mut self, _: &[u8]) -> bool {
        match *self {}
    }

    pub(crate) fn fill(&mut self, _: &TcpStream, _: usize) -> io::Result<usize> {
        match *self {}
    }

    pub(crate) fn read_all(&mut self) -> Vec<u8> {
        match *self {}
    }

    pub(crate) fn drain(&mut self, _: &TcpStream) -> io::Result<usize> {
        match *self {}
    }
}
