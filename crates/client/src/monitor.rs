//! A client as its operator's probes see it.

use std::sync::Arc;

use prometheus::{
    Registry, TextEncoder, register_gauge_with_registry as gauge,
    register_int_counter_with_registry as counter, register_int_gauge_vec_with_registry as gauges,
};
use zklb_balance::BreakerState;

use crate::error::ConnectError;
use crate::meters::{Meters, registry};
use crate::placer::Placer;

/// The metrics and the readiness of a [`Client`](crate::Client).
#[derive(Clone)]
pub struct Monitor(Arc<Placer>);

impl Monitor {
    pub(crate) fn new(placer: Arc<Placer>) -> Self {
        let monitor = Self(placer);
        monitor.meters();
        monitor
    }

    fn meters(&self) -> &Meters {
        self.0.meters.get_or_init(|| Meters::new(self.0.view.service()))
    }

    /// Whether the client holds a session, or else knows servers and nothing against them. A
    /// ZooKeeper outage does not change that.
    pub fn ready(&self) -> Result<(), ConnectError> {
        let servers = self.0.view.sessions_by_server();
        match self.0.obstacle() {
            _ if servers.iter().any(|(_, held)| *held > 0) => Ok(()),
            Some(obstacle) => Err(obstacle),
            None if servers.is_empty() => Err(self.0.view.why_empty()),
            None => Ok(()),
        }
    }

    /// The `zklb_client_*` metrics in Prometheus's text format, to serve or to append to others.
    pub fn metrics(&self) -> String {
        let mut families = self.meters().registry.gather();
        families.extend(self.readings().iter().flat_map(Registry::gather));
        TextEncoder::new().encode_to_string(&families).unwrap_or_default()
    }

    /// The gauges are made anew each time, so that a server's series goes when the server does.
    fn readings(&self) -> prometheus::Result<Registry> {
        let (all, servers) = (registry(self.0.view.service())?, self.0.view.sessions_by_server());
        let sessions = gauges!("sessions", "Open sessions on each server.", &["server"], all)?;
        for (server, held) in &servers {
            sessions.with_label_values(&[server.to_string()]).set((*held).into());
        }
        let breakers =
            gauges!("breaker", "Whether it is in this state.", &["server", "state"], all)?;
        for (server, actual) in self.0.view.breakers() {
            for state in [BreakerState::Closed, BreakerState::Open, BreakerState::HalfOpen] {
                let labels = [server.to_string(), state.to_string()];
                breakers.with_label_values(&labels).set((state == actual).into());
            }
        }
        let trips = self.0.view.roster.lock().trips();
        counter!("breaker_trips_total", "Closed breakers that opened.", all)?.inc_by(trips);
        let read = |name, help, value| gauge!(name, help, all).map(|gauge| gauge.set(value));
        read("servers", "Servers that are listed or in use.", servers.len() as f64)?;
        read("ready", "Whether sessions are held or can be opened.", self.ready().is_ok().into())?;
        if let Some((connected, age)) = self.0.view.freshness() {
            let age = age.map_or(f64::INFINITY, |age| age.as_secs_f64());
            read("zookeeper_connected", "Whether ZooKeeper is there.", connected.into())?;
            read("directory_age_seconds", "Time since the list was known to be right.", age)?;
        }
        Ok(all)
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
