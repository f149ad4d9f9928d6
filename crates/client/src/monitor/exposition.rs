//! A client's metrics as text: its counters, and gauges that are read on demand.

use prometheus::proto::MetricFamily;
use prometheus::{
    Registry, TextEncoder, register_gauge_with_registry as gauge,
    register_int_counter_with_registry as counter, register_int_gauge_vec_with_registry as gauges,
};
use zklb_balance::BreakerState;

use super::Monitor;
use crate::metrics::series::registry;

impl Monitor {
    /// The `zklb_client_*` metrics in Prometheus's text format, to serve or to append to others.
    pub fn metrics(&self) -> String {
        TextEncoder::new().encode_to_string(&self.metric_families()).unwrap_or_default()
    }

    /// The same metrics as values, to merge with those of other clients or servers in the process.
    pub fn metric_families(&self) -> Vec<MetricFamily> {
        let mut families = self.0.metrics().enable(self.0.discovery().service()).registry.gather();
        families.extend(self.readings().iter().flat_map(Registry::gather));
        families
    }

    /// Reads the gauges into a new registry, so that a server's series disappear when the server does.
    fn readings(&self) -> prometheus::Result<Registry> {
        let discovery = self.0.discovery();
        let all = registry(discovery.service())?;
        let servers = discovery.sessions_by_server();
        let sessions = gauges!("sessions", "Open sessions on each server.", &["server"], all)?;
        for (server, held) in &servers {
            sessions.with_label_values(&[server.to_string()]).set((*held).into());
        }
        let breakers =
            gauges!("breaker", "Whether it is in this state.", &["server", "state"], all)?;
        for (server, actual) in discovery.breakers() {
            for state in [BreakerState::Closed, BreakerState::Open, BreakerState::HalfOpen] {
                let labels = [server.to_string(), state.to_string()];
                breakers.with_label_values(&labels).set((state == actual).into());
            }
        }
        let trips = discovery.roster.lock().trips();
        counter!("breaker_trips_total", "Closed breakers that opened.", all)?.inc_by(trips);
        let read = |name, help, value| gauge!(name, help, all).map(|gauge| gauge.set(value));
        read("servers", "Servers that are listed or in use.", servers.len() as f64)?;
        read("ready", "Whether sessions are held or can be opened.", self.ready().is_ok().into())?;
        if let Some((connected, age)) = discovery.source().freshness() {
            let age = age.map_or(f64::INFINITY, |age| age.as_secs_f64());
            read("zookeeper_connected", "Whether ZooKeeper is there.", connected.into())?;
            read("directory_age_seconds", "Time since the list was known to be right.", age)?;
        }
        Ok(all)
    }
}
