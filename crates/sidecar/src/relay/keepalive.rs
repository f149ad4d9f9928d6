//! Keeping TCP keepalive on a stream's sockets as it should be, with few system calls.

use std::time::{Duration, Instant};

use zklb_net::{Keepalive, KeepaliveTrigger};
use zklb_protocols::PerPeer;

use crate::relay::end::End;

/// A change must last this long before it is applied, which spares short streams and short stalls the system calls.
const DEBOUNCE: Duration = Duration::from_secs(1);

pub(crate) struct Keepalives {
    idle: Option<Duration>,
    /// Whose bytes had all been read when the sockets were last set.
    all_read: PerPeer<bool>,
    /// The trigger for which the server's socket was last set.
    trigger: KeepaliveTrigger,
    changes_at: Option<Instant>,
}

impl Keepalives {
    /// A peer is probed once it has been `idle` for so long.
    pub(crate) fn new(idle: Option<Duration>) -> Self {
        Self {
            idle,
            all_read: PerPeer::default(),
            trigger: KeepaliveTrigger::None,
            changes_at: None,
        }
    }

    /// Forgets what has been set, because a socket has been replaced.
    pub(crate) fn forget(&mut self) {
        *self = Self::new(self.idle);
    }

    /// Whether a probe may have gone out on a stream that has been `silent` for so long. The kernel's timer may have
    /// started before the last bytes were read, hence the margin.
    pub(crate) fn may_have_probed(&self, silent: Duration) -> bool {
        self.trigger != KeepaliveTrigger::None || self.idle.is_some_and(|idle| silent >= idle / 2)
    }

    /// Returns when it should be called again.
    pub(crate) fn update(
        &mut self,
        ends: &PerPeer<End>,
        all_read: PerPeer<bool>,
        trigger: KeepaliveTrigger,
        now: Instant,
    ) -> Option<Instant> {
        let has_new_trigger = trigger != self.trigger;
        let is_off = self.idle.is_none() && trigger == KeepaliveTrigger::None;
        if !has_new_trigger && (is_off || all_read == self.all_read) {
            self.changes_at = None;
        } else if has_new_trigger || now >= *self.changes_at.get_or_insert(now + DEBOUNCE) {
            Keepalive::new(self.idle, KeepaliveTrigger::None, all_read.client)
                .apply(&ends.client.socket);
            Keepalive::new(self.idle, trigger, all_read.server).apply(&ends.server.socket);
            *self = Self { all_read, trigger, changes_at: None, ..*self };
        }
        self.changes_at
    }
}
