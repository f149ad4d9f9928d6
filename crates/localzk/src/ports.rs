//! Ports that stay free while their owner restarts.

use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::Error;

/// Below the range from which the kernel gives ports to outgoing connections.
const PORTS: Range<u16> = 10_000..32_000;

static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| fastrand::usize(..PORTS.len()).into());

/// A loopback port that nothing listens on, and that this process has not been given before.
pub fn free_port() -> Result<u16, Error> {
    let next = || PORTS.start + (NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len()) as u16;
    (0..1000).find_map(|_| check(next()).ok()).map_or_else(|| check(next()), Ok)
}

pub(crate) fn check(port: u16) -> Result<u16, Error> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(|cause| Error::Port { port, cause })?;
    Ok(port)
}
