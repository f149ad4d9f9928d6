//! The names of `real.rs` on a turmoil host.
#![expect(missing_docs, reason = "`real.rs` describes each")]

use std::cell::Cell;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::task::{JoinError, JoinSet};
// A simulated process is a `LocalSet`, so that pausing it stops all its tasks.
pub use tokio::task::spawn_local as spawn;
pub use turmoil::net::{TcpListener, TcpStream};
use uuid::Uuid;

use super::Traffic;
use crate::Keepalive;

pub async fn listen(address: SocketAddr, _: Traffic) -> io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
}

pub async fn connect_to_write(address: SocketAddr) -> io::Result<TcpStream> {
    TcpStream::connect(address).await
}

pub async fn half_open(address: SocketAddr) -> io::Result<()> {
    TcpStream::connect(address).await.map(drop)
}

pub fn set_nodelay(_: &TcpListener) -> io::Result<()> {
    Ok(())
}

pub fn reset_on_close(_: &TcpStream) {}

/// turmoil has no keepalive, so a host that is silent to dials counts as gone.
pub fn set_keepalive(_: &TcpStream, keepalive: Keepalive) -> bool {
    keepalive.user_timeout.is_none()
}

pub fn has_hung_up(_: &TcpStream) -> bool {
    false
}

pub async fn has_only_hung_up(_: &TcpStream) -> bool {
    false
}

pub fn has_peer_ended(_: &TcpStream) -> bool {
    false
}

#[derive(Debug)]
pub enum ResetWatch {}

impl ResetWatch {
    /// turmoil cannot duplicate a socket.
    pub fn new(_: &TcpStream) -> Option<Self> {
        None
    }

    pub async fn is_reset(self) -> bool {
        match self {}
    }
}

pub fn spawn_in(tasks: &mut JoinSet<()>, task: impl Future<Output = ()> + Send + 'static) {
    tasks.spawn_local(task);
}

/// Runs `work` in place, because another thread would make the run nondeterministic.
pub async fn spawn_blocking<T>(work: impl FnOnce() -> T) -> Result<T, JoinError> {
    Ok(work())
}

pub fn unix_time() -> Duration {
    turmoil::since_epoch().unwrap_or_default()
}

pub fn steady_unix_time() -> Duration {
    unix_time()
}

pub fn uptime() -> Duration {
    turmoil::sim_elapsed().unwrap_or_default() + SUSPENDED.get()
}

thread_local!(static SUSPENDED: Cell<Duration> = Cell::default());

/// Has [`uptime`] jump while timers stand still, as after every machine has been suspended for `time`.
pub fn suspend(time: Duration) {
    SUSPENDED.set(SUSPENDED.get() + time);
}

pub fn host_name() -> String {
    "simulated".into()
}

pub fn loopback_id() -> String {
    host_name()
}

pub fn unique_id() -> Uuid {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid()
}

pub(super) fn open_files_limit() -> u64 {
    1 << 20
}
