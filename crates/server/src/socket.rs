//! The listening socket, and how many more the process can afford.

use std::io;
use std::net::{SocketAddr, TcpListener};

use rustix::process::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};
use zklb_registry::Protocol;

use crate::error::BindError;

/// Descriptors left to ZooKeeper's socket, the resolver and the application.
const SPARE: u64 = 48;
const MAX_PIPES: u64 = 32;

/// Listens, for a crowd that may arrive at once.
pub fn listen(address: SocketAddr, protocol: Protocol) -> io::Result<TcpListener> {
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

/// The process's limit on open files, divided up.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// Sessions, and connections that are shaking hands or being refused.
    pub sockets: usize,
    /// Fewer than `sockets`, so that a full server can still say so.
    pub(crate) sessions: u32,
    /// Those that streams may borrow for bulk.
    pub pipes: usize,
}

impl Room {
    pub(crate) fn for_sessions() -> Result<Self, BindError> {
        Self::new(1, SPARE, 0)
    }

    /// A stream has a socket at each end, and each of the `threads` that relay has two descriptors.
    pub fn for_streams(threads: usize) -> Result<Self, BindError> {
        Self::new(2, SPARE + 2 * threads as u64, MAX_PIPES)
    }

    fn new(each: u64, spare: u64, max_pipes: u64) -> Result<Self, BindError> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let pipes = max_pipes.min(limit / 16);
        let sockets =
            u32::try_from(limit.saturating_sub(spare + 2 * pipes) / each).unwrap_or(u32::MAX);
        match sockets - sockets.div_ceil(8).min(256) {
            0 => Err(BindError::Descriptors(limit)),
            sessions => Ok(Self { sockets: sockets as usize, sessions, pipes: pipes as usize }),
        }
    }
}
