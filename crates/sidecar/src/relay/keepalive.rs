//! Keeping TCP keepalive on a stream's sockets as it should be, with few system calls.

use std::time::{Duration, Instant};

use zklb_net::{Keepalive, KeepaliveTrigger};

use crate::relay::end::End;

/// A change must last this long, which spares short streams and short stalls the system calls.
const SETTLE: Duration = Duration::from_secs(1);

pub(crate) struct Keepalives {
    idle: Option<Duration>,
    /// What the sockets have been set for: whose bytes are awaited, and the doubt about the server.
    set_for: ([bool; 2], KeepaliveTrigger),
    changes_at: Option<Instant>,
}

impl Keepalives {
    /// For peers that are probed once they have been `idle`.
    pub(crate) fn new(idle: Option<Duration>) -> Self {
        Self { idle, set_for: Default::default(), changes_at: None }
    }

    /// Returns when it should be called again.
    pub(crate) fn update(
        &mut self,
        [client, server]: &[End; 2],
        awaited: [bool; 2],
        keepalive_trigger: KeepaliveTrigger,
        now: Instant,
    ) -> Option<Instant> {
        let has_new_keepalive_trigger = keepalive_trigger != self.set_for.1;
        let is_off = self.idle.is_none() && keepalive_trigger == KeepaliveTrigger::None;
        if !has_new_keepalive_trigger && (is_off || awaited == self.set_for.0) {
            self.changes_at = None;
        } else if has_new_keepalive_trigger || now >= *self.changes_at.get_or_insert(now + SETTLE) {
            Keepalive::new(self.idle, KeepaliveTrigger::None, awaited[0]).apply(&client.socket);
            Keepalive::new(self.idle, keepalive_trigger, awaited[1]).apply(&server.socket);
            self.set_for = (awaited, keepalive_trigger);
            self.changes_at = None;
        }
        self.changes_at
    }
}
