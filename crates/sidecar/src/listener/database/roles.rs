//! Which servers have the role that a listener wants. There is no I/O here, and the time is passed in.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use zklb_protocols::{History, Position, StreamProtocol};
use zklb_registry::{Address, Leadership, Protocol, Record, State};

use super::settings::DatabaseRole;

/// For how long a primary that is no longer listed keeps its predecessors from leading again. Its observer may only
/// have lost its ZooKeeper session.
const REMEMBER_FOR: Duration = Duration::from_secs(60);

/// What a listener makes of its service's records.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Roles {
    pub(super) is_known: bool,
    /// The servers that new connections may go to, unless they drain.
    pub(super) usable: BTreeSet<Address>,
    pub(super) primary: Option<Address>,
    /// Why no server gets writes although some claim to be the primary.
    pub(super) dispute: Option<String>,
    /// The servers that are up and are not usable.
    unwanted: BTreeSet<Address>,
    /// The history of each replica that is not down.
    replicas: BTreeMap<Address, History>,
    /// The primary's history, and the offset at which that has begun.
    branch: Option<(History, u64)>,
    /// Whether some observer publishes no role, or one of another kind of database.
    has_unknown_role: bool,
    wanted: DatabaseRole,
}

/// What is to become of the connections to one server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Fitting,
    /// They should move if they can.
    Unwanted,
    /// They must begin no transaction, since it has become a replica.
    Demoted,
    /// They must send nothing, since it is not the primary and may take writes all the same.
    Deposed,
}

impl Standing {
    pub(super) fn is_evicted(self) -> bool {
        matches!(self, Self::Demoted | Self::Deposed)
    }
}

impl Roles {
    /// A primary that is down or unlisted keeps its connections until another has taken its place.
    pub(super) fn standing(&self, server: &Address) -> Standing {
        let is_unwanted = self.unwanted.contains(server);
        match self.wanted {
            _ if self.usable.contains(server) => Standing::Fitting,
            DatabaseRole::Primary if self.replicas.contains_key(server) => Standing::Demoted,
            DatabaseRole::Primary if self.primary.is_some() || self.dispute.is_some() => {
                Standing::Deposed
            }
            _ if is_unwanted && !self.usable.is_empty() => Standing::Unwanted,
            _ => Standing::Fitting,
        }
    }

    /// Adds what the observers know to a `position` that `server` has told a session.
    pub(super) fn complete(&self, server: &Address, position: Option<&mut Position>) {
        if let Some(position) = position {
            position.complete(self.replicas.get(server), self.branch.as_ref());
        }
    }

    /// The servers that have a role and are not down.
    pub(super) fn running(&self) -> impl Iterator<Item = &Address> {
        self.usable.iter().chain(&self.unwanted)
    }

    /// Why no server is usable.
    pub(super) fn explain_lack(&self) -> &str {
        match (&self.dispute, self.wanted) {
            _ if !self.is_known => "there is no list of servers from ZooKeeper",
            (Some(dispute), _) => dispute,
            _ if self.has_unknown_role => {
                "no server publishes a role that fits; each needs an observer with this listener's --protocol"
            }
            (None, DatabaseRole::Primary) => "no primary is up",
            (None, _) => "no primary is up, and no replica that keeps up",
        }
    }
}

pub(super) struct RoleTracker {
    protocol: StreamProtocol,
    wanted: DatabaseRole,
    /// The latest primary, and when it was last listed.
    last_primary: Option<(Position, Instant)>,
}

impl RoleTracker {
    pub(super) fn new(protocol: StreamProtocol, wanted: DatabaseRole) -> Self {
        Self { protocol, wanted, last_primary: None }
    }

    pub(super) fn decide<'a>(
        &mut self,
        records: impl Iterator<Item = &'a Record>,
        now: Instant,
    ) -> Roles {
        let speaks = |record: &&Record| {
            record.replication.as_ref().is_some_and(|it| {
                matches!(it.position.history, History::Postgres { .. })
                    == (self.protocol == StreamProtocol::Postgres)
            })
        };
        let (records, strangers): (Vec<_>, Vec<_>) = records.partition(speaks);
        let has_unknown_role = strangers.iter().any(|it| it.state != State::Down);
        self.last_primary.take_if(|(_, listed_at)| now > *listed_at + REMEMBER_FOR);
        let leadership =
            Leadership::among(records.iter().copied(), self.last_primary.as_ref().map(|it| &it.0));
        let primary = leadership.primary();
        if let Some(replication) = primary.and_then(|it| it.replication.as_ref()) {
            self.last_primary = Some((replication.position.clone(), now));
        }

        let is_readable = |record: &&Record| {
            record.protocol == Protocol::Tcp
                && record.replication.as_ref().is_some_and(|it| !it.is_primary() && !it.is_lagging)
        };
        let replicas = records.iter().copied().filter(is_readable);
        let has_replica = replicas.clone().any(|it| it.state == State::Up);
        let chosen = match self.wanted {
            DatabaseRole::Primary => Vec::from_iter(primary),
            DatabaseRole::Replica if has_replica => replicas.collect(),
            DatabaseRole::Replica | DatabaseRole::Any => replicas.chain(primary).collect(),
        };
        let is_open = |record: &&Record| record.state != State::Down;
        let usable =
            BTreeSet::from_iter(chosen.into_iter().filter(is_open).map(|it| it.address.clone()));
        let others = records.iter().copied().filter(is_open);
        let history = |record: &Record| {
            let replication = record.replication.as_ref().filter(|it| !it.is_primary())?;
            Some((record.address.clone(), replication.position.history.clone()))
        };
        Roles {
            is_known: true,
            replicas: others.clone().filter_map(history).collect(),
            branch: self
                .last_primary
                .as_ref()
                .and_then(|(it, _)| Some((it.history.clone(), it.branched_at?))),
            unwanted: others
                .map(|it| &it.address)
                .filter(|it| !usable.contains(it))
                .cloned()
                .collect(),
            usable,
            primary: primary.map(|it| it.address.clone()),
            dispute: describe_dispute(&leadership),
            has_unknown_role,
            wanted: self.wanted,
        }
    }
}

fn describe_dispute(leadership: &Leadership<'_>) -> Option<String> {
    let Leadership::Disputed(claimants) = leadership else { return None };
    let names = Vec::from_iter(claimants.iter().map(|it| it.address.to_string())).join(" and ");
    Some(match claimants.len() {
        1 => {
            format!("{names} claims to be the primary, but a later one has gone; it gets no writes")
        }
        _ => format!(
            "{names} claim to be the primary, and nothing tells which is the later; none gets writes"
        ),
    })
}
