//! The fleet's admin ports, in the format of Prometheus's HTTP service discovery.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use zklb_registry::Address;

use super::timeline::MISSING_FOR_MS;
use crate::survey::ServiceStatus;

/// Beyond this many entries, a port is dropped as soon as no record lists it.
const MAX_REMEMBERED: usize = 20_000;

/// The services behind each admin port, with the time when each was last listed there.
///
/// A port stays for a while after its record has gone. A process whose program is down, or that is cut off from
/// ZooKeeper, has no record, and its metrics are what tells why.
#[derive(Debug, Default)]
pub(super) struct Targets(BTreeMap<(Address, String), u64>);

impl Targets {
    pub(super) fn record(&mut self, services: &[ServiceStatus], at: u64) {
        for ServiceStatus { service, servers, listeners, .. } in services {
            let of_servers = servers.iter().map(|server| &server.admin);
            let admins = of_servers.chain(listeners.iter().map(|listener| &listener.admin));
            // Prometheus makes a URL of a target, so it must be nothing but a host and a port.
            let addresses = admins.flatten().filter_map(|admin| admin.parse().ok());
            self.0.extend(addresses.map(|address| ((address, service.clone()), at)));
        }
        let keep_for = if self.0.len() > MAX_REMEMBERED { 0 } else { MISSING_FOR_MS };
        self.0.retain(|_, listed_at| at <= *listed_at + keep_for);
    }

    /// One target group for each port. Prometheus drops `__meta` labels after relabelling, so the label collides with
    /// none that is scraped.
    pub(super) fn groups(&self) -> Vec<Value> {
        let mut ports = BTreeMap::<_, BTreeSet<_>>::new();
        for (address, service) in self.0.keys() {
            ports.entry(address).or_default().insert(service.as_str());
        }
        let group = |(address, services): (&Address, BTreeSet<&str>)| {
            // A slash is a safe separator, because no name of a znode holds one.
            let services = format!("/{}/", Vec::from_iter(services).join("/"));
            json!({ "targets": [address.to_string()], "labels": { "__meta_zklb_services": services } })
        };
        ports.into_iter().map(group).collect()
    }
}
