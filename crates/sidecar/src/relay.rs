//! Joins two sockets, so that each peer sees what it would see if it were connected to the other.
//!
//! An end of input passes on as one, and the other direction goes on. A failure passes on as a reset,
//! after the bytes that came before it. A relay that is dropped resets both peers, so that neither takes
//! a cut stream for a whole one.

use std::io::ErrorKind;
use std::net::Shutdown;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::flow::{Break, Flow, failure};

pub(crate) const KEEPALIVE: Duration = Duration::from_secs(30);
/// A stream that ends sooner is spared the system calls that set keepalive up.
const SETTLED_AFTER: Duration = Duration::from_secs(1);
/// How long a peer gets to take the last bytes of one that has failed.
const LINGER: Duration = Duration::from_secs(2);

/// A socket, and what to send on it ahead of the other's bytes.
pub(crate) struct End {
    pub(crate) socket: TcpStream,
    pub(crate) first: Bytes,
}

struct Pair {
    near: TcpStream,
    far: TcpStream,
    is_whole: bool,
}

impl Drop for Pair {
    fn drop(&mut self) {
        if !self.is_whole {
            let _ = (self.near.set_zero_linger(), self.far.set_zero_linger());
        }
    }
}

/// After `keepalive` of silence, the kernel starts to check that each peer is still there.
pub(crate) fn relay(near: End, far: End, keepalive: Option<Duration>) -> impl Future<Output = ()> {
    let (to_near, to_far) = (near.first, far.first);
    let pair = Pair { near: near.socket, far: far.socket, is_whole: false };
    async move {
        let mut pair = pair;
        let Pair { near, far, is_whole } = &mut pair;
        let (mut up, mut down) = (Flow::new(near, far, to_far), Flow::new(far, near, to_near));
        let mut work = pin!(pass_both(&mut up, &mut down));
        if let Some(idle) = keepalive {
            if let Ok(outcome) = timeout(SETTLED_AFTER, &mut work).await {
                return *is_whole = outcome;
            }
            keep_alive(near, idle);
            keep_alive(far, idle);
        }
        *is_whole = work.await;
    }
}

fn keep_alive(socket: &TcpStream, idle: Duration) {
    let probes =
        TcpKeepalive::new().with_time(idle).with_interval((idle / 3).max(Duration::from_secs(1)));
    // Only a socket that has failed refuses this, and its flow reports that.
    let _ = SockRef::from(socket).set_tcp_keepalive(&probes.with_retries(3));
}

/// Returns whether both directions came to their ends.
async fn pass_both<'a>(up: &mut Flow<'a>, down: &mut Flow<'a>) -> bool {
    let (outcome, first, second) = tokio::select! {
        biased;
        outcome = up.pass() => (outcome, up, down),
        outcome = down.pass() => (outcome, down, up),
    };
    let (orphan, cause) = match outcome.and_then(|()| end(first)) {
        Err(Break::Source(cause)) => (first, cause),
        Err(Break::Sink(cause)) => (second, cause),
        Ok(()) => tokio::select! {
            biased;
            outcome = second.pass() => match outcome {
                // Closing the sockets passes this end on.
                Ok(()) => return true,
                Err(Break::Source(cause)) => (second, cause),
                Err(Break::Sink(cause)) => (first, cause),
            },
            cause = failure(first.source) => (first, cause),
        },
    };
    // Boxed, so that a stream at rest does not carry it.
    let _ = Box::pin(timeout(LINGER, pass_last_bytes(orphan, cause))).await;
    false
}

fn end(flow: &Flow<'_>) -> Result<(), Break> {
    // This fails only once the sink has, whose own error says more.
    let cause = |error| flow.sink.take_error().ok().flatten().unwrap_or(error).kind();
    SockRef::from(flow.sink).shutdown(Shutdown::Write).map_err(|error| Break::Sink(cause(error)))
}

/// The source of `orphan` has failed with `cause`, but what it sent before can still be read.
async fn pass_last_bytes(orphan: &mut Flow<'_>, cause: ErrorKind) -> Result<(), Break> {
    orphan.pass().await?;
    until_sent(orphan.sink).await;
    // This is the error of a peer that had ended its input before it reset.
    if cause == ErrorKind::BrokenPipe { end(orphan) } else { Ok(()) }
}

/// A reset discards what the kernel has yet to send.
#[cfg(target_os = "linux")]
async fn until_sent(socket: &TcpStream) {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};

    // With this mark, a socket is writable only while nothing waits in it.
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(1);
    let is_waiting =
        || poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&Timespec::default())) == Ok(0);
    while is_waiting() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[cfg(not(target_os = "linux"))]
async fn until_sent(_: &TcpStream) {}

#[cfg(test)]
mod tests;
