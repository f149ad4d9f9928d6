//! Asking the kernel whether a stream's peer is still there.
//!
//! A failed dial says nothing of the connections that are open: a program that stops gracefully refuses new ones,
//! and one whose backlog is full leaves them unanswered. So it only raises a doubt, which each stream settles for
//! itself with TCP keepalive.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

const URGENT_IDLE: Duration = Duration::from_secs(1);
const URGENT_TIMEOUT: Duration = Duration::from_secs(3);

/// What the last dial of a host has shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KeepaliveTrigger {
    /// Nothing is amiss.
    #[default]
    None,
    /// It refuses, or its name or its route has gone. It may have restarted, and forgotten its connections.
    Unavailable,
    /// It is silent or unreachable, and may be gone.
    Silent,
}

impl KeepaliveTrigger {
    /// What a dial that has failed with `error` shows.
    pub fn after(error: &io::Error) -> Self {
        match error.kind() {
            ErrorKind::HostUnreachable | ErrorKind::TimedOut => Self::Silent,
            _ => Self::Unavailable,
        }
    }
}

/// A [`KeepaliveTrigger`] that the streams of one host read without a lock.
#[derive(Debug, Default)]
pub struct SharedKeepaliveTrigger(AtomicU8);

impl SharedKeepaliveTrigger {
    /// Its value.
    pub fn get(&self) -> KeepaliveTrigger {
        [KeepaliveTrigger::None, KeepaliveTrigger::Unavailable, KeepaliveTrigger::Silent]
            [usize::from(self.0.load(Ordering::Relaxed))]
    }

    /// Returns whether that was a change.
    pub fn set(&self, keepalive_trigger: KeepaliveTrigger) -> bool {
        self.0.swap(keepalive_trigger as u8, Ordering::Relaxed) != keepalive_trigger as u8
    }
}

/// When the kernel gives a socket's peer up. The default leaves that to its limit on retransmissions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keepalive {
    /// It probes a peer that has been silent for this long, and gives up after as long again, or 3 s at least.
    pub idle: Option<Duration>,
    /// It gives up when bytes have gone untaken for this long. Linux only.
    pub untaken: Option<Duration>,
}

impl Keepalive {
    /// For a socket that is usually probed when `idle`.
    ///
    /// Only a peer whose bytes are `awaited` is probed. One that has ended or is held up may have closed with its
    /// last bytes still on their way, and would answer a probe with a reset, which destroys them.
    pub fn new(idle: Option<Duration>, keepalive_trigger: KeepaliveTrigger, awaited: bool) -> Self {
        let idle =
            if keepalive_trigger == KeepaliveTrigger::None { idle } else { Some(URGENT_IDLE) };
        Self {
            idle: idle.filter(|_| awaited),
            untaken: (keepalive_trigger == KeepaliveTrigger::Silent).then_some(URGENT_TIMEOUT),
        }
    }

    /// Sets it on `socket`. Only one that has failed refuses, and its next use says how.
    pub fn apply(self, socket: &impl AsFd) {
        let socket = SockRef::from(socket);
        let _ = match self.idle {
            Some(idle) => {
                let probes = TcpKeepalive::new().with_time(idle).with_retries(3);
                socket.set_tcp_keepalive(&probes.with_interval((idle / 3).max(URGENT_IDLE)))
            }
            None => socket.set_keepalive(false),
        };
        #[cfg(target_os = "linux")]
        let _ = socket.set_tcp_user_timeout(self.untaken);
    }
}
