//! The state of the cluster once its faults have healed, as the kernel and ZooKeeper tell it.

use serde::{Deserialize, Serialize};

use crate::history::Seconds;
use crate::members::{Member, Role};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// The time since the last fault healed.
    pub after: Seconds,
    /// The load of every server, including the active/standby pair and the programs.
    pub loads: Vec<Load>,
    /// How far the holders' counter has risen since the last fault healed, in a run that has holders.
    pub increments: Option<u64>,
    pub footprints: Vec<Footprint>,
    pub ephemerals: usize,
    /// The znodes that are not ephemeral.
    pub persistents: usize,
    /// The watches on all nodes together.
    pub watches: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    pub server: Member,
    /// The kernel's count.
    pub connections: usize,
    /// The count in each record that has the server's address.
    pub published: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Footprint {
    pub worker: Member,
    pub resident_kib: usize,
    pub descriptors: usize,
}

impl Snapshot {
    pub fn loads_of(&self, role: Role) -> impl Iterator<Item = &Load> + Clone {
        self.loads.iter().filter(move |load| load.server.0 == role)
    }

    /// Whether every server has a record. Of the active/standby pair, only the leader has one.
    pub fn lists_every_server(&self) -> bool {
        let is_listed = |load: &Load| !load.published.is_empty();
        self.loads.iter().filter(|load| load.server.0 != Role::HaServer).all(is_listed)
            && self.loads_of(Role::HaServer).any(is_listed)
    }
}
