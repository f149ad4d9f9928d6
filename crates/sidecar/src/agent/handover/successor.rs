//! The successor's side of a hand-over. It also starts the roles of an agent that has no predecessor.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use zklb_net::sys::SetAside;
use zklb_server::extension::{Health, Held, Stage};

use super::PREPARE_TIMEOUT;
use super::arrivals::{Arrivals, Arrived};
use super::channel::{Channel, unexpected, within};
use super::link::{Offered, Predecessor, with_sockets};
use super::message::{Message, OfferedRole, VERSION};
use crate::agent::Task;
use crate::agent::error::{AgentError, HandoverError};
use crate::agent::name::match_roles;
use crate::agent::role::{Role, RoleContext};
use crate::agent::sockets::Sockets;
use crate::agent::spec::RoleSpec;

/// How long the successor waits for a message before the commit. The predecessor may be busy with a reload, or with
/// another successor.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(40);

/// The roles that a predecessor offers, and the channel to it.
pub(in crate::agent) struct Offer {
    channel: Channel,
    pid: u32,
    /// Set if the offer comes from this process itself, as in a reload.
    pub(in crate::agent) is_reload: bool,
    takes_close: bool,
    roles: Vec<OfferedRole>,
}

pub(in crate::agent) struct Started {
    pub(in crate::agent) roles: Vec<Arc<Role>>,
    pub(in crate::agent) tasks: Vec<Task>,
    /// The roles that have taken the place of others, each with the index of that other in the offer.
    pub(in crate::agent) replacements: Offered,
    /// The predecessor's process id, and the streams that come from it.
    taken_over: Option<(u32, Arrived)>,
}

impl Started {
    /// Has the roles serve, and waits for their streams. Returns the process id of any predecessor, and how many
    /// streams have come from it.
    pub(in crate::agent) async fn serve(&mut self) -> Option<(u32, usize)> {
        self.roles.iter().for_each(|role| role.set_stage(Stage::Serving));
        let (pid, arrived) = self.taken_over.take()?;
        Some((pid, arrived.all().await))
    }
}

impl Offer {
    /// Asks the predecessor for its offer. Its listening sockets go into `sockets`.
    pub(in crate::agent) async fn ask(
        channel: Channel,
        sockets: &mut Sockets,
    ) -> Result<Self, HandoverError> {
        let request = Message::TakeOver { version: VERSION, takes_links: true, in_batches: true };
        channel.send(&request, &[]).await?;
        loop {
            match within(PREDECESSOR_TIMEOUT, channel.receive()).await? {
                (Message::Sockets { uses }, descriptors) => {
                    uses.into_iter()
                        .zip(descriptors)
                        .for_each(|(purpose, it)| sockets.inherit(purpose, it));
                }
                (Message::Offer { version: ..=VERSION, pid, roles, takes_close }, _) => {
                    return Ok(Self { channel, pid, is_reload: false, takes_close, roles });
                }
                (Message::Offer { version, .. }, _) => return Err(HandoverError::Version(version)),
                (Message::Refused { reason }, _) => return Err(HandoverError::Refused(reason)),
                _ => return Err(unexpected()),
            }
        }
    }
}

/// Starts all of `specs`, or none of them. They take over what they can of any `offer`, and wait to be told
/// to [serve](Started::serve).
pub(in crate::agent) async fn start_roles(
    specs: Vec<RoleSpec>,
    context: &RoleContext,
    sockets: &mut Sockets,
    offer: Option<Offer>,
) -> Result<Started, AgentError> {
    let offered = offer.as_ref().map_or(&[][..], |offer| &offer.roles);
    let names = Vec::from_iter(specs.iter().map(RoleSpec::name));
    let pairs =
        match_roles(&Vec::from_iter(offered.iter().map(|it| &it.name)), &Vec::from_iter(&names));
    if let Some(Offer { pid, is_reload: false, .. }) = offer
        && pairs.iter().all(Option::is_none)
    {
        return Err(AgentError::Unrelated(pid));
    }
    let mut started = Started {
        roles: Vec::new(),
        tasks: Vec::new(),
        replacements: Vec::new(),
        taken_over: None,
    };
    let mut replacements = Replacements(Vec::new());
    for ((spec, name), index) in specs.into_iter().zip(&names).zip(pairs) {
        // A plain server that changes its service must drain, or the old service's listeners would go on dialling it.
        let changes_service =
            |old: &OfferedRole| spec.is_plain_server() && old.name.service != spec.service;
        let can_inherit = |old: &OfferedRole| !old.ha && !spec.is_ha() && !changes_service(old);
        let inherited = index.filter(|index| can_inherit(&offered[*index]));
        let predecessor = inherited
            .and_then(|index| Some((&offered[index].name, offered[index].server.as_ref()?)));
        let start = Role::start(spec, context, (sockets, index), predecessor);
        let (role, task) = start.await.map_err(|error| context.name_role(name, error))?;
        replacements.0.extend(inherited.map(|index| (index, role.clone())));
        started.roles.push(role);
        started.tasks.push(task);
    }
    if let Some(Offer { channel, pid, is_reload, takes_close, roles }) = offer {
        replacements.prepare(&roles, context).await?;
        // In a reload, the old roles have reserved them.
        let descriptors = if is_reload { 0 } else { replacements.descriptors_to_come(&roles) };
        channel.check_room_for(descriptors)?;
        let mut reserved = SetAside::new(descriptors);
        let Commit { adopted, remaining, in_batches } = replacements.take_over(&channel).await?;
        reserved.remove(2 * adopted);
        let (arrivals, arrived) = Arrivals::new(adopted, reserved);
        started.taken_over = Some((pid, arrived));
        let held = |index| {
            let connections = remaining.iter().find(|it| it.0 == index).map_or(0, |it| it.1);
            Held { connections, finishing: 0 }
        };
        let heirs = replacements.0.iter().map(|(index, role)| (*index, role.clone(), held(*index)));
        let predecessor = Predecessor { channel, takes_close, in_batches };
        context.links.follow(predecessor, in_batches.then_some(arrivals), heirs);
        started.replacements = replacements.0;
    }
    Ok(started)
}

/// How things stand when the predecessor has let go.
struct Commit {
    /// The streams that have come so far.
    adopted: usize,
    /// How many connections the predecessor still has of each role.
    remaining: Vec<(usize, u32)>,
    /// Whether the rest of the streams follow.
    in_batches: bool,
}

/// The roles that take the place of others, each with the index of that other in the offer.
struct Replacements(Offered);

impl Replacements {
    /// Waits until each role has read its settings and knows its program's health. If its predecessor's program is up,
    /// its own must be up too.
    async fn prepare(
        &self,
        offered: &[OfferedRole],
        context: &RoleContext,
    ) -> Result<(), AgentError> {
        let deadline = Instant::now() + PREPARE_TIMEOUT;
        for (index, role) in &self.0 {
            let name_role = |error| context.name_role(&role.name, error);
            let informed = timeout_at(deadline, role.informed()).await;
            informed.map_err(|_| name_role(AgentError::ZooKeeperTimeout(PREPARE_TIMEOUT)))?;
            offered[*index].listener.iter().for_each(|listener| role.recall(listener));
            let was_up = offered[*index].server.as_ref().is_some_and(|server| server.up);
            if let Some(server) = role.server() {
                let is_enough = |health: &Health| {
                    *health == Health::Up || !was_up && *health != Health::Unknown
                };
                if timeout_at(deadline, server.until_health(is_enough)).await.is_err() && was_up {
                    let cause = match server.health() {
                        Health::Down(outage) => outage.cause,
                        _ => "no check could be made".into(),
                    };
                    return Err(name_role(AgentError::Unhealthy(PREPARE_TIMEOUT, cause)));
                }
            }
        }
        Ok(())
    }

    /// The most descriptors that the streams of the `offered` roles will take.
    fn descriptors_to_come(&self, offered: &[OfferedRole]) -> usize {
        let roles = self.0.iter().map(|(index, _)| &offered[*index]);
        roles.map(|role| 2 * role.connections.saturating_sub(role.left_behind) as usize).sum()
    }

    /// Receives the first streams, and adopts them once the predecessor commits.
    async fn take_over(&self, channel: &Channel) -> Result<Commit, HandoverError> {
        channel
            .send(&Message::Ready { roles: self.0.iter().map(|it| it.0).collect() }, &[])
            .await?;
        let mut held = Vec::new();
        loop {
            match within(PREDECESSOR_TIMEOUT, channel.receive()).await? {
                (Message::Streams { role, streams }, sockets) => {
                    held.push((self.of(role)?, with_sockets(streams, sockets)?));
                }
                (Message::End, _) => break,
                _ => return Err(unexpected()),
            }
        }
        channel.send(&Message::Holding, &[]).await?;
        // This wait has no timeout. Giving up now could drop streams that the predecessor has just let go of.
        let (Message::Commit { remaining, in_batches }, _) = channel.receive().await? else {
            return Err(unexpected());
        };
        let adopted = held.iter().map(|(_, streams)| streams.len()).sum();
        held.into_iter().for_each(|(role, streams)| role.adopt(streams));
        Ok(Commit { adopted, remaining, in_batches })
    }

    fn of(&self, index: usize) -> Result<&Role, HandoverError> {
        self.0.iter().find(|it| it.0 == index).map(|it| &*it.1).ok_or_else(unexpected)
    }
}
