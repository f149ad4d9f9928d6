//! TCP keepalive on a stream's sockets, while the relay waits to hear from them.
//!
//! It is off for a peer that has ended or is held up. That one may have closed with its last bytes still
//! on their way, and would answer a probe with a reset, which destroys them.

use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};

use crate::relay::end::End;

/// A change must last this long, which spares short streams and short stalls the system calls.
const SETTLE: Duration = Duration::from_secs(1);

pub(crate) struct Keepalive {
    idle: Option<Duration>,
    is_on: [bool; 2],
    changes_at: Option<Instant>,
}

impl Keepalive {
    /// The kernel probes a peer that has been `idle`, and gives up after as long again.
    pub(crate) fn new(idle: Option<Duration>) -> Self {
        Self { idle, is_on: [false; 2], changes_at: None }
    }

    /// Returns when it should be called again.
    pub(crate) fn update(
        &mut self,
        ends: &[End; 2],
        awaited: [bool; 2],
        now: Instant,
    ) -> Option<Instant> {
        let Some(idle) = self.idle.filter(|_| awaited != self.is_on) else {
            self.changes_at = None;
            return None;
        };
        if now >= *self.changes_at.get_or_insert(now + SETTLE) {
            let pause = (idle / 3).max(Duration::from_secs(1));
            let probes = TcpKeepalive::new().with_time(idle).with_interval(pause).with_retries(3);
            for (end, on) in ends.iter().zip(awaited) {
                let socket = SockRef::from(&end.socket);
                let _ = if on {
                    socket.set_tcp_keepalive(&probes)
                } else {
                    socket.set_keepalive(false)
                };
            }
            (self.is_on, self.changes_at) = (awaited, None);
        }
        self.changes_at
    }
}
