//! Choosing ports that stay free while their owner restarts.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::net::TcpSocket;

use crate::error::Error;

/// These lie below the range from which the kernel gives ports to outgoing connections.
const PORTS: Range<u16> = 10_000..32_000;

static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| fastrand::usize(..PORTS.len()).into());

/// A loopback port that nothing listens on, and that this process has not been given before.
pub fn free_port() -> Result<u16, Error> {
    let next = || PORTS.start + (NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len()) as u16;
    (0..1000).find_map(|_| check(next()).ok()).map_or_else(|| check(next()), Ok)
}

/// Checks that `port` is free. It binds without listening, because a child that another thread is starting holds a copy
/// of the socket for a moment, and a listening copy would keep the port from its owner.
pub(crate) fn check(port: u16) -> Result<u16, Error> {
    let bind = || {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())
    };
    bind().map(|()| port).map_err(|cause| Error::Port { port, cause })
}
