//! Which servers a rollout deploys, and in which order.

use std::num::NonZeroU32;

use anyhow::{Context, bail, ensure};
use zklb_registry::{Entry, Folder, KeptOrder, Registry, State};

use crate::tool::drain::server::Server;
use crate::tool::target::{Names, Target};

pub(super) struct Plan {
    pub(super) steps: Vec<Step>,
    /// Which servers it leaves out, and why.
    pub(super) skipped: Vec<String>,
    /// How many servers of the service are up.
    up: usize,
}

/// One server's part in a rollout.
pub(super) struct Step {
    pub(super) names: KeptOrder,
    /// Whether it was listed. One that a failed rollout has left drained may no longer run.
    pub(super) is_listed: bool,
}

impl Plan {
    /// Plans for `targets`, or for all servers if there are none. Those that take no clients come first, since
    /// deploying them costs nothing and may mend them.
    pub(super) async fn read(registry: &Registry, targets: &[Target]) -> anyhow::Result<Self> {
        let folder = Folder::new(registry);
        let (listed, kept) = tokio::try_join!(folder.read(), KeptOrder::list(registry))?;
        let entries = listed.entries();
        let is_left_over = |order: &KeptOrder| {
            order.is_of_rollout && !entries.iter().any(|entry| order.applies_to(&entry.record))
        };
        let left_over = Vec::from_iter(kept.into_iter().filter(is_left_over));
        let service = registry.service().name();

        let known = Vec::from_iter(
            entries.iter().map(Names::from).chain(left_over.iter().map(Names::from)),
        );
        let mut chosen = Vec::new();
        let mut skipped = Vec::new();
        for target in targets {
            chosen.push(target.position(&known).await?.with_context(|| target.not_found(service))?);
        }
        if targets.is_empty() {
            let is_primary = |entry: &Entry| {
                entry.record.state != State::Down
                    && entry.record.replication.as_ref().is_some_and(|it| it.is_primary())
            };
            chosen.extend((0..entries.len()).filter(|index| !is_primary(&entries[*index])));
            for Entry { record, .. } in entries.iter().filter(|it| is_primary(it)) {
                let advice = "switch over under \"zklb pause\", and then name it to deploy it";
                ensure!(
                    !chosen.is_empty(),
                    "{} is the primary, and has no replica to take its place",
                    record.address
                );
                skipped.push(format!("{}, which is the primary; {advice}", record.address));
            }
            for KeptOrder { address, .. } in &left_over {
                skipped.push(format!(
                    "{address}, which an earlier rollout has left drained and unlisted; name it to deploy it"
                ));
            }
        }
        if chosen.is_empty() {
            match registry.others_if_unknown().await?.filter(|others| !others.is_empty()) {
                Some(others) => bail!("there is no service {service:?}; the services are {others}"),
                None => bail!("{service:?} has no servers; \"zklb status\" lists the services"),
            }
        }
        let is_up = |entry: &Entry| entry.record.state == State::Up;
        chosen.sort_by_key(|index| (entries.get(*index).is_some_and(is_up), *index));
        chosen.dedup();

        let mut steps = Vec::new();
        for index in chosen {
            steps.push(match entries.get(index) {
                Some(entry) => {
                    Step { names: Server::listed(registry, entry)?.names, is_listed: true }
                }
                None => Step { names: left_over[index - entries.len()].clone(), is_listed: false },
            });
        }
        let is_standby =
            |entry: &Entry| entry.record.down.as_ref().is_some_and(|down| down.standby);
        ensure!(
            !entries.iter().any(is_standby),
            "{service:?} is active/standby, and its servers cannot be drained"
        );
        // Standbys that are healthy have no record, so the only server that is up may be an elected one.
        if let [only] = Vec::from_iter(entries.iter().filter(|it| is_up(it)))[..] {
            Server::at_address(registry, KeptOrder::for_server(only)).refuse_if_elected().await?;
        }
        Ok(Self { steps, skipped, up: entries.iter().filter(|it| is_up(it)).count() })
    }

    /// How many turns run at once. One server always stays up, unless the user has insisted.
    pub(super) fn at_once(&self, parallel: NonZeroU32, force: bool) -> usize {
        let spare = if force { usize::MAX } else { self.up.saturating_sub(1).max(1) };
        (parallel.get() as usize).min(spare).min(self.steps.len())
    }
}
