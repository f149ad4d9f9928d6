//! The listening socket.

use std::io;
use std::net::{SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};
use zklb_registry::Protocol;

use crate::error::BindError;

/// Listens, for a crowd that may arrive at once.
///
/// `adopt` makes of the socket what its owner needs. Returns that, and the address with any free port filled in.
pub fn listen<T>(
    address: SocketAddr,
    protocol: Protocol,
    adopt: fn(TcpListener) -> io::Result<T>,
) -> Result<(T, SocketAddr), BindError> {
    let listening = open(address, protocol).and_then(|socket| {
        let local = socket.local_addr()?;
        Ok((adopt(socket)?, local))
    });
    listening.map_err(|cause| BindError::Listen { address, cause })
}

fn open(address: SocketAddr, protocol: Protocol) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Accepted sockets inherit these two, which saves system calls on each. The second keeps the
    // kernel from queueing megabytes for a slow reader, and so shows a heartbeat its progress in small
    // steps. A stream has no heartbeat, and its bulk would cost half as much again.
    socket.set_tcp_nodelay(true)?;
    if protocol == Protocol::Framed {
        #[cfg(target_os = "linux")]
        socket.set_tcp_notsent_lowat(128 * 1024)?;
    }
    socket.bind(&address.into())?;
    // The kernel cuts this down to its own limit. A whole server's sessions can arrive at once.
    socket.listen(u16::MAX.into())?;
    Ok(socket.into())
}
