//! TCP keepalive, by which the kernel finds out whether a stream's peer is still there.
//!
//! A failed dial does not prove that the open connections to that host are dead: a program that stops gracefully
//! refuses new ones, and one whose backlog is full leaves them unanswered. So a failed dial only triggers faster
//! keepalive probes, and each stream finds out for itself.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

const URGENT_IDLE: Duration = Duration::from_secs(1);
const URGENT_TIMEOUT: Duration = Duration::from_secs(3);

/// The outcome of the last dial of a host, which decides how urgently the open streams to it are probed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KeepaliveTrigger {
    /// The dial succeeded, so the streams keep their usual keepalive.
    #[default]
    None,
    /// The host refused, or its name or its route has gone. It may have restarted and forgotten its connections, so its
    /// streams are probed after 1 s of silence.
    Unavailable,
    /// The host was silent or unreachable, and may be gone. Its streams are probed after 1 s of silence, and also fail
    /// when sent bytes stay unacknowledged for 3 s.
    Silent,
}

impl KeepaliveTrigger {
    /// The trigger that follows from a dial which has failed with `error`.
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
    /// The current trigger.
    pub fn get(&self) -> KeepaliveTrigger {
        [KeepaliveTrigger::None, KeepaliveTrigger::Unavailable, KeepaliveTrigger::Silent]
            [usize::from(self.0.load(Ordering::Relaxed))]
    }

    /// Sets the trigger, and returns whether it changed.
    pub fn set(&self, trigger: KeepaliveTrigger) -> bool {
        self.0.swap(trigger as u8, Ordering::Relaxed) != trigger as u8
    }
}

/// The settings by which the kernel decides that a socket's peer is gone. By default only its limit on retransmissions
/// applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keepalive {
    /// The kernel probes a peer that has been silent for this long, and gives up after as long again, or 3 s at least.
    pub idle: Option<Duration>,
    /// The kernel gives up when sent bytes have gone unacknowledged for this long. This is Linux's `TCP_USER_TIMEOUT`.
    pub user_timeout: Option<Duration>,
}

impl Keepalive {
    /// The settings for a socket that is usually probed after being `idle`, given the `trigger` of its host.
    ///
    /// A peer is probed only while all of its bytes have been read. One that we are not reading from may have closed
    /// with its last bytes still on their way. It would answer a probe with a reset, which destroys them.
    pub fn new(idle: Option<Duration>, trigger: KeepaliveTrigger, is_all_read: bool) -> Self {
        let idle = if trigger == KeepaliveTrigger::None { idle } else { Some(URGENT_IDLE) };
        Self {
            idle: idle.filter(|_| is_all_read),
            user_timeout: (trigger == KeepaliveTrigger::Silent).then_some(URGENT_TIMEOUT),
        }
    }

    /// Applies the settings to `socket`. Errors are ignored: only a socket that has failed refuses them, and its next
    /// use reports that failure.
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
        let _ = socket.set_tcp_user_timeout(self.user_timeout);
    }
}
