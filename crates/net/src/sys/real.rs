//! The operating system itself.

use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use futures_util::FutureExt;
use rustix::io::ioctl_fionread;
use rustix::process::{Resource, getrlimit};
use rustix::time::{ClockId, clock_gettime};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::TcpSocket;
pub use tokio::net::{TcpListener, TcpStream};
pub use tokio::task::spawn_blocking;
use tokio::task::{JoinHandle, JoinSet, unconstrained};
use tracing::Instrument;
use uuid::Uuid;

use super::Traffic;
use crate::Keepalive;

/// Listens on `address` with the largest backlog that the kernel allows. Needs a tokio runtime.
pub async fn listen(address: SocketAddr, traffic: Traffic) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Accepted sockets inherit these two options, which saves system calls on each. `TCP_NOTSENT_LOWAT` keeps the
    // kernel from queueing megabytes for a slow reader, so that the heartbeat sees that reader's progress in small
    // steps. A raw stream has no heartbeat, and the option would make its bulk transfers cost half as much again.
    socket.set_tcp_nodelay(true)?;
    if traffic == Traffic::Frames {
        #[cfg(target_os = "linux")]
        socket.set_tcp_notsent_lowat(128 * 1024)?;
    }
    socket.bind(&address.into())?;
    // The kernel cuts this down to its own limit. A whole server's sessions can arrive at once.
    socket.listen(u16::MAX.into())?;
    // A hello is acknowledged by its answer, which saves a packet. Listening clears this option, so it comes last.
    if traffic == Traffic::Frames {
        #[cfg(target_os = "linux")]
        socket.set_tcp_quickack(false)?;
    }
    TcpListener::from_std(socket.into())
}

/// Connects for a client that writes at once. On Linux the last packet of the handshake travels with those bytes, which
/// saves a packet, and wakes the server only when there is something to read.
pub async fn connect_to_write(address: SocketAddr) -> io::Result<TcpStream> {
    withholding_ack(address)?.connect(address).await
}

fn withholding_ack(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    #[cfg(target_os = "linux")]
    SockRef::from(&socket).set_tcp_quickack(false)?;
    Ok(socket)
}

/// Checks that `address` accepts connections. On Linux the last packet of the handshake is held back and a reset sent
/// in its place. The program never sees the connection, so it neither logs it nor counts it as an aborted one.
pub async fn half_open(address: SocketAddr) -> io::Result<()> {
    let socket = withholding_ack(address)?;
    SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
    socket.connect(address).await.map(drop)
}

/// Turns Nagle's algorithm off for the sockets that `listener` accepts.
pub fn set_nodelay(listener: &TcpListener) -> io::Result<()> {
    SockRef::from(listener).set_tcp_nodelay(true)
}

/// Makes the close of `socket` a reset, so that its peer cannot mistake a cut-off answer for a complete one.
pub fn reset_on_close(socket: &TcpStream) {
    let _ = SockRef::from(socket).set_linger(Some(Duration::ZERO));
}

/// Sets `keepalive` on `socket`. Returns false if the kernel cannot tell that its peer is gone.
pub fn set_keepalive(socket: &TcpStream, keepalive: Keepalive) -> bool {
    keepalive.apply(socket);
    true
}

/// Whether the peer of `socket` has ended its output, and all of that has been read.
pub fn has_hung_up(socket: &TcpStream) -> bool {
    matches!(SockRef::from(socket).peek(&mut [MaybeUninit::uninit()]), Ok(0))
}

/// Waits for the peer of `socket` to send anything, and returns whether that is only an end or a reset. It reads
/// nothing.
pub async fn has_only_hung_up(socket: &TcpStream) -> bool {
    !matches!(socket.peek(&mut [0]).await, Ok(1..))
}

/// Whether the peer of `socket` has ended or reset the connection, even if bytes before that are unread. It asks only
/// tokio's reactor, so it takes neither data nor an error away from the socket's reader.
pub fn has_peer_ended(socket: &TcpStream) -> bool {
    let readiness = unconstrained(socket.ready(Interest::READABLE)).now_or_never();
    readiness.is_some_and(|ready| ready.map_or(true, |ready| ready.is_read_closed()))
}

/// Keeps a connection open after its socket has been closed, to see whether its peer resets it.
#[derive(Debug)]
pub struct ResetWatch(std::net::TcpStream);

impl ResetWatch {
    /// If closing `socket` would be orderly, its peer gets that end at once. A reset waits until this is dropped.
    /// `None` if the process has no descriptor to spare.
    pub fn new(socket: &impl AsFd) -> Option<Self> {
        let socket = Socket::from(socket.as_fd().try_clone_to_owned().ok()?);
        // A peek would take the error of a reset away.
        let has_unread = ioctl_fionread(&socket).is_ok_and(|length| length > 0);
        if !has_unread && socket.linger().is_ok_and(|linger| linger.is_none()) {
            let _ = socket.shutdown(Shutdown::Write);
        }
        Some(Self(socket.into()))
    }

    /// Waits for a reset. Returns false if it cannot tell.
    pub async fn is_reset(self) -> bool {
        let Ok(socket) = TcpStream::from_std(self.0) else { return false };
        socket.ready(Interest::ERROR).await.is_ok()
    }
}

/// Starts `task`. It stays in the caller's span, so that what it logs is put down to the same service.
pub fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(task.in_current_span())
}

/// Starts `task` in `tasks`, as [`spawn`] does.
pub fn spawn_in(tasks: &mut JoinSet<()>, task: impl Future<Output = ()> + Send + 'static) {
    tasks.spawn(task.in_current_span());
}

/// The time since 1970.
pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The time since 1970, on a clock that keeps running forward when the machine's clock is set back.
pub fn steady_unix_time() -> Duration {
    static BOOTED_AT_MICROS: AtomicU64 = AtomicU64::new(0);
    let now = unix_time();
    let uptime = uptime();
    let booted_at = now.saturating_sub(uptime).as_micros() as u64;
    uptime
        + Duration::from_micros(
            BOOTED_AT_MICROS.fetch_max(booted_at, Ordering::Relaxed).max(booted_at),
        )
}

/// A monotonic clock that, unlike `Instant`, counts the time for which the machine was suspended.
pub fn uptime() -> Duration {
    #[cfg(target_os = "linux")]
    const CLOCK: ClockId = ClockId::Boottime;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: ClockId = ClockId::Monotonic;
    clock_gettime(CLOCK).try_into().unwrap_or_default()
}

/// The name of this machine.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// An id that processes share if they share a loopback interface. On Linux that is one network namespace during one
/// boot. Without `/proc` it is the machine's name.
pub fn loopback_id() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    match (boot, fs::read_link("/proc/thread-self/ns/net")) {
        (Ok(boot), Ok(namespace)) => format!("{}/{}", boot.trim(), namespace.display()),
        _ => host_name(),
    }
}

/// An id that no other process makes.
pub fn unique_id() -> Uuid {
    Uuid::new_v4()
}

pub(super) fn open_files_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
