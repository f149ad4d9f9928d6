//! The state of the cluster once its faults have healed, as the kernel and ZooKeeper tell it.

use serde::{Deserialize, Serialize};

use crate::cast::{Member, Role};
use crate::history::Seconds;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Census {
    /// Since the last fault healed.
    pub(crate) after: Seconds,
    /// Of every server, active/standby ones too.
    pub(crate) loads: Vec<Load>,
    pub(crate) footprints: Vec<Footprint>,
    pub(crate) ephemerals: usize,
    /// The znodes that are not ephemeral.
    pub(crate) persistents: usize,
    /// Over all nodes.
    pub(crate) watches: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Load {
    pub(crate) server: Member,
    /// The kernel's count.
    pub(crate) connections: usize,
    /// The count in each record that has the server's address.
    pub(crate) published: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Footprint {
    pub(crate) actor: Member,
    pub(crate) resident_kib: usize,
    pub(crate) descriptors: usize,
}

impl Census {
    pub(crate) fn loads_of(&self, role: Role) -> impl Iterator<Item = &Load> + Clone {
        self.loads.iter().filter(move |load| load.server.0 == role)
    }

    /// The pair counts as one.
    pub(crate) fn lists_every_server(&self) -> bool {
        let is_listed = |load: &Load| !load.published.is_empty();
        self.loads_of(Role::Server).all(is_listed) && self.loads_of(Role::HaServer).any(is_listed)
    }
}
