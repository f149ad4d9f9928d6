//! A server as its operator's probes see it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::meters::Meters;
use crate::shared::Shared;

/// Why a server takes no new sessions. A ZooKeeper outage is no such reason.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotReady {
    /// It is draining.
    #[error("draining")]
    Draining,
    /// The program that it stands for fails its health check.
    #[error("its program is down")]
    Down,
    /// It is an active/standby server that does not lead.
    #[error("standing by")]
    Standby,
    /// Clients cannot find it: it has yet to register, or has no address to advertise.
    #[error("not registered in ZooKeeper")]
    Unregistered,
}

/// The metrics and the readiness of a [`Server`](crate::Server).
#[derive(Clone, Debug)]
pub struct Monitor(Arc<Shared>);

impl Monitor {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        let monitor = Self(shared);
        monitor.meters();
        monitor
    }

    fn meters(&self) -> &Meters {
        let service = self.0.registry.as_ref().map(|registry| registry.service().name());
        self.0.meters.get_or_init(|| Meters::new(service))
    }

    /// Whether clients can find the server and be admitted, up to its cap.
    pub fn ready(&self) -> Result<(), NotReady> {
        let standing = self.0.tally.standing();
        let is_listed = standing.address.is_some() && self.0.registered.load(Ordering::Relaxed);
        if standing.draining {
            Err(NotReady::Draining)
        } else if standing.is_down() {
            Err(NotReady::Down)
        } else if standing.standby {
            Err(NotReady::Standby)
        } else if self.0.registry.is_some() && !is_listed {
            Err(NotReady::Unregistered)
        } else {
            Ok(())
        }
    }

    /// The `zklb_server_*` metrics in Prometheus's text format, to serve or to append to others.
    pub fn metrics(&self) -> String {
        let (meters, standing) = (self.meters(), self.0.tally.standing());
        meters.sessions.set(standing.count.connections.into());
        meters.cap.set(standing.cap.into());
        meters.weight.set(standing.count.weight.get().into());
        meters.ready.set(self.ready().is_ok().into());
        meters.draining.set(standing.draining.into());
        meters.down.set(standing.is_down().into());
        meters.standby.set(standing.standby.into());
        if let (Some(gauge), Some(registry)) = (&meters.zookeeper, &self.0.registry) {
            gauge.set(registry.is_connected().into());
        }
        meters.encode()
    }
}
