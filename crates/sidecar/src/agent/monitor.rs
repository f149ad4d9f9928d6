//! The metrics and the readiness of all of an agent's roles together.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::TextEncoder;
use prometheus::proto::{LabelPair, MetricFamily};

use super::role::{Role, RoleMonitor};

/// A cheap, cloneable handle on the metrics and readiness of all the roles of an agent.
#[derive(Clone)]
pub struct Monitor {
    roles: Arc<Mutex<Arc<[Arc<Role>]>>>,
    labels_roles: bool,
}

/// Some roles are not ready. It displays the reason of each on a line of its own.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotReady(String);

impl Monitor {
    pub(super) fn new(labels_roles: bool) -> Self {
        Self { roles: Arc::default(), labels_roles }
    }

    pub(super) fn set_roles(&self, roles: &[Arc<Role>]) {
        *self.roles.lock() = roles.into();
    }

    /// Succeeds if every role is ready.
    pub fn ready(&self) -> Result<(), NotReady> {
        let roles = self.roles.lock().clone();
        let causes = Vec::from_iter(roles.iter().filter_map(|role| {
            let cause = match role.monitor.as_ref()? {
                RoleMonitor::Client(_) if role.stop.is_cancelled() => "stopping".into(),
                RoleMonitor::Client(monitor) => monitor.ready().err()?.to_string(),
                RoleMonitor::Server(monitor) => monitor.ready().err()?.to_string(),
            };
            Some(if self.labels_roles { format!("{}: {cause}", role.name) } else { cause })
        }));
        if causes.is_empty() { Ok(()) } else { Err(NotReady(causes.join("\n"))) }
    }

    /// The metrics in Prometheus's text format. That allows each family only once, so the roles' families are merged.
    pub fn metrics(&self) -> String {
        let roles = self.roles.lock().clone();
        let mut merged = BTreeMap::<_, MetricFamily>::new();
        for role in roles.iter() {
            let families = match &role.monitor {
                Some(RoleMonitor::Server(monitor)) => monitor.metric_families(),
                Some(RoleMonitor::Client(monitor)) => monitor.metric_families(),
                None => continue,
            };
            for mut family in families {
                if self.labels_roles {
                    add_label(&mut family, "address", &role.address);
                }
                match merged.entry(family.name().to_owned()) {
                    Entry::Vacant(entry) => drop(entry.insert(family)),
                    Entry::Occupied(entry) => {
                        entry.into_mut().mut_metric().extend(family.take_metric())
                    }
                }
            }
        }
        TextEncoder::new()
            .encode_to_string(&Vec::from_iter(merged.into_values()))
            .unwrap_or_default()
    }
}

fn add_label(family: &mut MetricFamily, name: &str, value: &str) {
    let mut label = LabelPair::default();
    label.set_name(name.into());
    label.set_value(value.into());
    for metric in family.mut_metric() {
        let mut labels = metric.take_label();
        labels.push(label.clone());
        metric.set_label(labels);
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
