//! The side that starts roles, in the place of a predecessor's or afresh.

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

use super::PREPARE_WITHIN;
use super::channel::{Channel, unexpected, within};
use super::message::{Message, OfferedRole, VERSION};
use crate::agent::Task;
use crate::agent::error::{AgentError, HandoverError};
use crate::agent::name::match_roles;
use crate::agent::role::{Role, RoleContext};
use crate::agent::sockets::Sockets;
use crate::agent::spec::RoleSpec;
use crate::relay::saved::SavedStream;

/// The predecessor may be busy with a reload, or with another successor.
const OFFER_WITHIN: Duration = Duration::from_secs(40);
/// Descriptors for all but the streams.
const SPARE: u32 = 1024;

/// What a predecessor has, and the way to it.
pub(in crate::agent) struct Offer {
    channel: Channel,
    pid: u32,
    /// Whether it is this process's own, in a reload.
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
    /// The predecessor's listening sockets go into `sockets`.
    pub(in crate::agent) async fn ask(
        channel: Channel,
        sockets: &mut Sockets,
    ) -> Result<Self, HandoverError> {
        channel.send(&Message::TakeOver { version: VERSION }, &[]).await?;
        loop {
            match within(OFFER_WITHIN, channel.receive()).await? {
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

/// Has all of `specs` serve, or none. They take over what they can of any `offer`.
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
    let mut heirs = Heirs(Vec::new());
    for ((spec, name), index) in specs.into_iter().zip(&names).zip(pairs) {
        // A plain server must be seen to leave its old service, or that one's listeners would go on dialling it.
        let changes_service =
            |old: &OfferedRole| spec.is_plain_server() && old.name.service != spec.service;
        let can_inherit = |old: &OfferedRole| !old.ha && !spec.is_ha() && !changes_service(old);
        let inherited = index.filter(|index| can_inherit(&offered[*index]));
        let predecessor = inherited.and_then(|index| offered[index].server.as_ref());
        let start = Role::start(spec, context, (sockets, index), predecessor);
        let (role, task) = start.await.map_err(|error| context.name_role(name, error))?;
        heirs.0.extend(inherited.map(|index| (index, role.clone())));
        started.roles.push(role);
        started.tasks.push(task);
    }
    if let Some(Offer { channel, pid, roles, .. }) = offer {
        let streams = roles.iter().fold(0, |all: u32, role| all.saturating_add(role.connections));
        channel.make_room(streams.saturating_mul(2).saturating_add(SPARE));
        heirs.prepare(&roles, context).await?;
        started.taken_over = Some((pid, heirs.take_over(&channel).await?));
        started.tasks.push(AbortOnDropHandle::new(tokio::spawn(heirs.follow(channel))));
    }
    started.roles.iter().for_each(|role| role.set_stage(Stage::Serving));
    Ok(started)
}

/// The roles that take the place of others, each with the index of that other in the offer.
struct Heirs(Vec<(usize, Arc<Role>)>);

type Streams = Vec<([OwnedFd; 2], SavedStream)>;

impl Heirs {
    /// Waits until each could serve as well as its predecessor does.
    async fn prepare(
        &self,
        offered: &[OfferedRole],
        context: &RoleContext,
    ) -> Result<(), AgentError> {
        let deadline = Instant::now() + PREPARE_WITHIN;
        for (index, role) in &self.0 {
            let blame = |error| context.name_role(&role.name, error);
            let informed = timeout_at(deadline, role.informed()).await;
            informed.map_err(|_| blame(AgentError::ZooKeeperTimeout(PREPARE_WITHIN)))?;
            let was_up = offered[*index].server.as_ref().is_some_and(|server| server.up);
            if let Some(server) = role.server().filter(|_| was_up) {
                let healthy = timeout_at(deadline, server.healthy()).await;
                healthy.map_err(|_| blame(AgentError::Unhealthy(PREPARE_WITHIN)))?;
            }
        }
        Ok(())
    }

    /// Returns the number of streams.
    async fn take_over(&self, channel: &Channel) -> Result<usize, HandoverError> {
        channel
            .send(&Message::Ready { roles: self.0.iter().map(|it| it.0).collect() }, &[])
            .await?;
        let mut held = Vec::new();
        loop {
            match within(OFFER_WITHIN, channel.receive()).await? {
                (Message::Streams { role, streams }, sockets) => {
                    held.push((self.of(role)?, with_sockets(streams, sockets)?));
                }
                (Message::End, _) => break,
                _ => return Err(unexpected()),
            }
        }
        channel.send(&Message::Holding, &[]).await?;
        // With no limit: to give up now could be to drop streams that the predecessor has just let go of.
        let (Message::Commit { remaining }, _) = channel.receive().await? else {
            return Err(unexpected());
        };
        let count = held.iter().map(|(_, streams)| streams.len()).sum();
        held.into_iter().for_each(|(role, streams)| role.adopt(streams));
        self.set_left_behind(&remaining);
        Ok(count)
    }

    /// Keeps in touch with the predecessor, until it or these roles have ended.
    async fn follow(self, channel: Channel) {
        let tell = async {
            let mut news = FuturesUnordered::new();
            for &(role, ref heir) in &self.0 {
                let replaced =
                    async { join_all(heir.server().map(|it| it.record_replaced())).await };
                news.push(replaced.map(move |_| Message::Registered { role }).boxed());
                news.push(heir.stop.cancelled().map(move |()| Message::Stopping { role }).boxed());
            }
            // A predecessor that has gone may have left streams in the socket, which must still be read.
            while let Some(message) = news.next().await
                && channel.send(&message, &[]).await.is_ok()
            {}
            pending().await
        };
        tokio::select! {
            () = tell => {}
            _ = join_all(self.0.iter().map(|(_, role)| role.end.cancelled())) => {}
            _ = self.take_the_rest(&channel) => {}
        }
        self.0.iter().for_each(|(_, role)| role.set_left_behind(0));
    }

    async fn take_the_rest(&self, channel: &Channel) -> Result<(), HandoverError> {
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
