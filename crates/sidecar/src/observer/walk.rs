//! One walk of the kernel's sockets, and the moment at which it was true.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use zklb_registry::Record;

use super::diagnostics::sockets_on_ports;
use super::socket_count::Socket;

/// Listeners tell by a count's time which of their connections it includes. So a walk that the scheduler has held up for
/// longer than this is made again, once.
const MAX_DELAY: Duration = Duration::from_millis(2);

pub(super) struct Walk {
    /// The sockets that listen or are established, by their local port.
    pub(super) sockets: HashMap<u16, Vec<Socket>>,
    /// Whether they have their bytes so far, which costs more.
    pub(super) has_volumes: bool,
    pub(super) revision: u64,
    /// The processor time that it took.
    pub(super) cost: Duration,
    was_held_up: bool,
}

impl Walk {
    /// Blocks for as long as the kernel takes.
    pub(super) fn of(ports: &[u16], with_volumes: bool) -> io::Result<Self> {
        match Self::once(ports, with_volumes)? {
            Self { was_held_up: true, cost, .. } => Self::once(ports, with_volumes)
                .map(|again| Self { cost: cost + again.cost, ..again }),
            walk => Ok(walk),
        }
    }

    fn once(ports: &[u16], has_volumes: bool) -> io::Result<Self> {
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let used_before = used();
        let began = Record::revision_now();
        let sockets = sockets_on_ports(ports, has_volumes)?;
        let ended = Record::revision_now();
        let cost = used().saturating_sub(used_before);
        let was_held_up = Duration::from_micros(ended.saturating_sub(began)) > cost + MAX_DELAY;
        Ok(Self { sockets, has_volumes, revision: began.midpoint(ended), cost, was_held_up })
    }
}
