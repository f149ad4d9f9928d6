//! What the relay does Linux's way. `portable.rs` has the same names for other systems.

mod pipe;

use std::io;
use std::net::SocketAddr;

use mio::Interest;
use mio::net::TcpStream;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, SendFlags};
use socket2::{Domain, SockRef, Socket, Type};

pub(crate) use self::pipe::Pipe;

pub(crate) const INTEREST: Interest =
    Interest::READABLE.add(Interest::WRITABLE).add(Interest::PRIORITY);
pub(crate) const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL;
/// Closes received descriptors on exec, so that a check's command cannot hold their connections open.
pub(crate) const RECEIVE_FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;

/// A socket that does not block. It holds the last packet of its handshake back until [`acknowledge`],
/// so that it can travel with the first bytes, which spares both sides a packet.
pub(crate) fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_quickack(false)?;
    Ok(socket)
}

pub(crate) fn acknowledge(socket: &TcpStream) {
    let _ = SockRef::from(socket).set_tcp_quickack(true);
}

/// Whether bytes still wait in `socket`. If so, it has an event once they have gone.
pub(crate) fn has_unsent(socket: &TcpStream) -> bool {
    // With this mark, it is writable only while nothing waits in it.
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(1);
    poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&Timespec::default())) == Ok(0)
}
