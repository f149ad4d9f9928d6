//! The successor's side of a hand-over. It also starts the roles of an agent that has no predecessor.

use std::future::pending;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use zklb_server::extension::Stage;

use super::PREPARE_TIMEOUT;
use super::channel::{Channel, unexpected, within};
use super::message::{Message, OfferedRole, VERSION};
use crate::agent::Task;
use crate::agent::error::{AgentError, HandoverError};
use crate::agent::name::match_roles;
use crate::agent::role::{Role, RoleContext};
use crate::agent::sockets::Sockets;
use crate::agent::spec::RoleSpec;
use crate::relay::saved::SavedStream;

/// How long the successor waits for a message before the commit. The predecessor may be busy with a reload, or with
/// another successor.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(40);
/// The descriptors that the successor allows for besides those of the streams.
const SPARE_DESCRIPTORS: u32 = 1024;

/// The roles that a predecessor offers, and the channel to it.
pub(in crate::agent) struct Offer {
    channel: Channel,
    pid: u32,
    /// Whether the offer comes from this process itself, as in a reload.
    pub(in crate::agent) is_own: bool,
    roles: Vec<OfferedRole>,
}

pub(in crate::agent) struct Started {
    pub(in crate::agent) roles: Vec<Arc<Role>>,
    pub(in crate::agent) tasks: Vec<Task>,
    /// The predecessor's process id, and how many streams came from it.
    pub(in crate::agent) taken_over: Option<(u32, usize)>,
}

impl Offer {
    /// Asks the predecessor for its offer. Its listening sockets go into `sockets`.
    pub(in crate::agent) async fn ask(
        channel: Channel,
        sockets: &mut Sockets,
    ) -> Result<Self, HandoverError> {
        channel.send(&Message::TakeOver { version: VERSION }, &[]).await?;
        loop {
            match within(PREDECESSOR_TIMEOUT, channel.receive()).await? {
                (Message::Sockets { uses }, descriptors) => {
                    uses.into_iter()
                        .zip(descriptors)
                        .for_each(|(purpose, it)| sockets.inherit(purpose, it));
                }
                (Message::Offer { version: ..=VERSION, pid, roles }, _) => {
                    return Ok(Self { channel, pid, is_own: false, roles });
                }
                (Message::Offer { version, .. }, _) => return Err(HandoverError::Version(version)),
                (Message::Refused { reason }, _) => return Err(HandoverError::Refused(reason)),
                _ => return Err(unexpected()),
            }
        }
    }
}

/// Starts all of `specs`, or none of them. They take over what they can of any `offer`.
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
    if let Some(Offer { pid, is_own: false, .. }) = offer
        && pairs.iter().all(Option::is_none)
    {
        return Err(AgentError::Unrelated(pid));
    }
    let mut started = Started { roles: Vec::new(), tasks: Vec::new(), taken_over: None };
    let mut replacements = Replacements(Vec::new());
    for ((spec, name), index) in specs.into_iter().zip(&names).zip(pairs) {
        // A plain server that changes its service must drain, or the old service's listeners would go on dialling it.
        let changes_service =
            |old: &OfferedRole| spec.is_plain_server() && old.name.service != spec.service;
        let can_inherit = |old: &OfferedRole| !old.ha && !spec.is_ha() && !changes_service(old);
        let inherited = index.filter(|index| can_inherit(&offered[*index]));
        let predecessor = inherited.and_then(|index| offered[index].server.as_ref());
        let start = Role::start(spec, context, (sockets, index), predecessor);
        let (role, task) = start.await.map_err(|error| context.name_role(name, error))?;
        replacements.0.extend(inherited.map(|index| (index, role.clone())));
        started.roles.push(role);
        started.tasks.push(task);
    }
    if let Some(Offer { channel, pid, roles, .. }) = offer {
        let streams = roles.iter().fold(0, |all: u32, role| all.saturating_add(role.connections));
        channel.reserve_descriptors(streams.saturating_mul(2).saturating_add(SPARE_DESCRIPTORS));
        replacements.prepare(&roles, context).await?;
        started.taken_over = Some((pid, replacements.take_over(&channel).await?));
        started.tasks.push(AbortOnDropHandle::new(tokio::spawn(replacements.follow(channel))));
    }
    started.roles.iter().for_each(|role| role.set_stage(Stage::Serving));
    Ok(started)
}

/// The roles that take the place of others, each with the index of that other in the offer.
struct Replacements(Vec<(usize, Arc<Role>)>);

type Streams = Vec<([OwnedFd; 2], SavedStream)>;

impl Replacements {
    /// Waits until each role has read its settings and, if its predecessor's program is up, has found its own up too.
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
            let was_up = offered[*index].server.as_ref().is_some_and(|server| server.up);
            if let Some(server) = role.server().filter(|_| was_up) {
                let healthy = timeout_at(deadline, server.healthy()).await;
                healthy.map_err(|_| name_role(AgentError::Unhealthy(PREPARE_TIMEOUT)))?;
            }
        }
        Ok(())
    }

    /// Receives the streams, and adopts them once the predecessor commits. Returns how many there were.
    async fn take_over(&self, channel: &Channel) -> Result<usize, HandoverError> {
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
        let (Message::Commit { remaining }, _) = channel.receive().await? else {
            return Err(unexpected());
        };
        let count = held.iter().map(|(_, streams)| streams.len()).sum();
        held.into_iter().for_each(|(role, streams)| role.adopt(streams));
        self.set_left_behind(&remaining);
        Ok(count)
    }

    /// Exchanges the messages that follow the commit, until the predecessor or these roles have ended.
    async fn follow(self, channel: Channel) {
        let report = async {
            let mut events = FuturesUnordered::new();
            for &(role, ref replacement) in &self.0 {
                let replaced =
                    async { join_all(replacement.server().map(|it| it.record_replaced())).await };
                events.push(replaced.map(move |_| Message::Registered { role }).boxed());
                events.push(
                    replacement.stop.cancelled().map(move |()| Message::Stopping { role }).boxed(),
                );
            }
            // A predecessor that has gone may have left streams in the socket, which must still be read.
            while let Some(message) = events.next().await
                && channel.send(&message, &[]).await.is_ok()
            {}
            pending().await
        };
        tokio::select! {
            () = report => {}
            _ = join_all(self.0.iter().map(|(_, role)| role.end.cancelled())) => {}
            _ = self.receive_remaining_streams(&channel) => {}
        }
        self.0.iter().for_each(|(_, role)| role.set_left_behind(0));
    }

    async fn receive_remaining_streams(&self, channel: &Channel) -> Result<(), HandoverError> {
        loop {
            match channel.receive().await? {
                (Message::Streams { role, streams }, sockets) => {
                    self.of(role)?.adopt(with_sockets(streams, sockets)?);
                }
                (Message::Remaining { remaining }, _) => self.set_left_behind(&remaining),
                _ => return Err(unexpected()),
            }
        }
    }

    fn of(&self, index: usize) -> Result<&Role, HandoverError> {
        self.0.iter().find(|it| it.0 == index).map(|it| &*it.1).ok_or_else(unexpected)
    }

    fn set_left_behind(&self, remaining: &[(usize, u32)]) {
        for (index, connections) in remaining {
            self.of(*index).into_iter().for_each(|role| role.set_left_behind(*connections));
        }
    }
}

fn with_sockets(
    streams: Vec<SavedStream>,
    sockets: Vec<OwnedFd>,
) -> Result<Streams, HandoverError> {
    if sockets.len() != 2 * streams.len() {
        return Err(HandoverError::Descriptors);
    }
    let mut sockets = sockets.into_iter();
    Ok(streams.into_iter().map_while(|it| Some(([sockets.next()?, sockets.next()?], it))).collect())
}
