//! A server's readiness and metrics, for an operator's probes.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;
#[cfg(feature = "metrics")]
use zklb_registry::WorkFigure;

use crate::state::State;
#[cfg(feature = "metrics")]
use crate::state::metrics::series::Series;

/// How long a server that needs no record waits for ZooKeeper to tell it of any drain order, before it is ready.
const ORDERS_WAIT: Duration = Duration::from_secs(2);

/// Why a server takes no new sessions. A ZooKeeper outage is no such reason.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NotReady {
    /// The server is draining.
    #[error("draining")]
    Draining,
    /// The program that the server registers fails its health check.
    #[error("its program is down")]
    Down,
    /// The server is active/standby, and does not lead.
    #[error("standing by")]
    Standby,
    /// Clients cannot find the server, because it has yet to register or has no address to advertise.
    #[error("not registered in ZooKeeper")]
    Unregistered,
}

/// The metrics and the readiness of a [`Server`](crate::Server) or an [`Acceptor`](crate::Acceptor).
#[derive(Clone, Debug)]
pub struct Monitor(Arc<State>);

impl Monitor {
    pub(crate) fn new(state: Arc<State>) -> Self {
        let monitor = Self(state);
        #[cfg(feature = "metrics")]
        monitor.series();
        monitor
    }

    #[cfg(feature = "metrics")]
    fn series(&self) -> &Series {
        self.0.metrics.enable(self.0.registry.as_ref().map(|registry| registry.service().name()))
    }

    /// Whether clients can find the server and be admitted, up to its cap.
    ///
    /// Each call counts as a balancer's probe, from which the [drain delay](crate::Builder::drain_delay) follows.
    pub fn ready(&self) -> Result<(), NotReady> {
        self.0.probes.lock().note(Instant::now());
        self.readiness()
    }

    fn readiness(&self) -> Result<(), NotReady> {
        let status = self.0.counter.status();
        let is_listed = status.address.is_some() && self.0.registered.load(Ordering::Relaxed);
        // The clients of such a server come through a balancer, which reads no record.
        let needs_no_record = self.0.config.closes_port_when_out_of_service
            && self.0.is_listening.load(Ordering::Relaxed)
            && self.0.started.elapsed() >= ORDERS_WAIT;
        if status.is_draining() {
            Err(NotReady::Draining)
        } else if status.is_down() {
            Err(NotReady::Down)
        } else if status.standby {
            Err(NotReady::Standby)
        } else if self.0.registry.is_some() && !is_listed && !needs_no_record {
            Err(NotReady::Unregistered)
        } else {
            Ok(())
        }
    }

    /// The `zklb_server_*` metrics in Prometheus's text format, to serve or to append to others.
    #[cfg(feature = "metrics")]
    pub fn metrics(&self) -> String {
        prometheus::TextEncoder::new().encode_to_string(&self.metric_families()).unwrap_or_default()
    }

    /// The same metrics as [`Self::metrics`] before they are encoded, for merging with those of other servers.
    #[cfg(feature = "metrics")]
    pub fn metric_families(&self) -> Vec<prometheus::proto::MetricFamily> {
        let series = self.series();
        let status = self.0.counter.status();
        series.sessions.set(status.count.connections.into());
        series.work.reset();
        if let Some(WorkFigure { unit, rate: Some(rate), .. }) = status.work {
            series.work.with_label_values(&[unit.name()]).set(rate.into());
        }
        series.cap.set(status.cap.into());
        series.weight.set(status.count.weight.get().into());
        series.buffered.set(self.0.memory.used() as i64);
        series.ready.set(self.readiness().is_ok().into());
        series.draining.set(status.is_draining().into());
        series.down.set(status.is_down().into());
        series.standby.set(status.standby.into());
        if let (Some(gauge), Some(registry)) = (&series.zookeeper, &self.0.registry) {
            gauge.set(registry.is_connected().into());
        }
        series.registry.gather()
    }
}
