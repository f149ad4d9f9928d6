//! The predecessor's side of a hand-over: it offers its roles, sends their streams, and winds the roles down.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;
use zklb_server::extension::Stage;

use super::channel::{Channel, MAX_DESCRIPTORS, unexpected, within};
use super::link::{Links, Offered};
use super::message::{Message, OfferedRole, SocketUse, VERSION};
use super::retired::{Successor, send_streams, supervise};
use super::{BATCH_SIZE, PREPARE_TIMEOUT, STEP_TIMEOUT};
use crate::agent::Task;
use crate::agent::error::HandoverError;
use crate::agent::role::Role;
use crate::relay::batches::Batch;

/// A connection to the control socket, with its first message.
#[derive(Debug)]
pub(in crate::agent) struct Request {
    pub(in crate::agent) channel: Channel,
    pub(in crate::agent) first: Result<Message, HandoverError>,
}

impl Request {
    pub(in crate::agent) async fn read(channel: Channel) -> Self {
        let first = within(STEP_TIMEOUT, channel.receive()).await.map(|(message, _)| message);
        Self { channel, first }
    }

    /// Turns the request down.
    pub(in crate::agent) async fn refuse(&self, reason: String) -> Result<(), HandoverError> {
        within(STEP_TIMEOUT, self.channel.send(&Message::Refused { reason }, &[])).await
    }
}

/// Who takes the roles over.
pub(in crate::agent) enum Recipient<'a> {
    /// New roles of this process, which keep its links.
    Reload,
    /// Another process, which also gets this one's own sockets and its links.
    Process(Vec<(SocketUse, BorrowedFd<'a>)>, Links),
}

pub(in crate::agent) struct HandedOver {
    pub(in crate::agent) roles: usize,
    /// The connections that the roles had at the commit.
    pub(in crate::agent) connections: usize,
    /// Ends each role that was handed over, once it has no connections left.
    pub(in crate::agent) task: Task,
}

/// Offers `roles` to the successor. Roles that the successor does not take are stopped.
/// If this fails or is cancelled, all roles go on as before.
pub(in crate::agent) async fn hand_over(
    request: Request,
    roles: &[Arc<Role>],
    recipient: Recipient<'_>,
) -> Result<HandedOver, HandoverError> {
    let (takes_links, in_batches) = match request.first {
        Ok(Message::TakeOver { version: VERSION.., takes_links, in_batches }) => {
            (takes_links, in_batches)
        }
        Ok(_) | Err(HandoverError::Malformed(_)) => {
            request
                .refuse(format!(
                    "it takes only a request to take over, in version {VERSION} or later"
                ))
                .await?;
            return Err(HandoverError::Malformed("no request to take over".into()));
        }
        Err(error) => return Err(error),
    };
    let (is_reload, sockets, links) = match recipient {
        Recipient::Reload => (true, Vec::new(), None),
        Recipient::Process(sockets, links) => (false, sockets, takes_links.then_some(links)),
    };
    let channel = request.channel;
    within(STEP_TIMEOUT, offer(&channel, roles, sockets)).await?;
    let (Message::Ready { roles: wanted }, _) =
        within(3 * PREPARE_TIMEOUT, channel.receive()).await?
    else {
        return Err(unexpected());
    };
    let (taken, dropped): (Vec<_>, Vec<_>) =
        roles.iter().cloned().enumerate().partition(|(index, _)| wanted.contains(index));

    let pause = Pause::begin(taken);
    let batches = send_before_commit(&channel, &pause.0, in_batches).await?;
    let (Message::Holding, _) = within(STEP_TIMEOUT, channel.receive()).await? else {
        return Err(unexpected());
    };
    let sent = |role: usize| -> u32 {
        batches.iter().filter(|(index, _)| *index == role).map(|(_, batch)| batch.len()).sum()
    };
    // After a reload, the links count toward the new roles themselves.
    let held =
        |role: &Role| if is_reload { role.own_connections() } else { role.held().connections };
    let remaining =
        pause.0.iter().map(|(index, role)| (*index, held(role).saturating_sub(sent(*index))));
    let commit = Message::Commit { remaining: remaining.collect(), in_batches };
    within(STEP_TIMEOUT, channel.send(&commit, &[])).await?;

    let retired = pause.retire();
    let connections = retired.iter().map(|(_, role)| role.own_connections() as usize).sum();
    for (index, role) in &retired {
        role.server().inspect(|server| server.add_successor_connections(sent(*index)));
    }
    batches.into_iter().for_each(|(_, batch)| batch.release());
    for (_, role) in &dropped {
        role.server().inspect(|server| server.set_removed());
        role.stop.cancel();
    }
    let successor = Successor::new(channel, in_batches);
    Ok(HandedOver {
        roles: retired.len(),
        connections,
        task: AbortOnDropHandle::new(tokio::spawn(supervise(successor, retired, links))),
    })
}

/// Sends one batch of streams if the rest can follow `in_batches`, and otherwise all. Returns each batch with the index
/// of its role.
async fn send_before_commit(
    channel: &Channel,
    roles: &Offered,
    in_batches: bool,
) -> Result<Vec<(usize, Batch)>, HandoverError> {
    let (size, most) = if in_batches { (BATCH_SIZE, 1) } else { (MAX_DESCRIPTORS / 2, usize::MAX) };
    let mut sent = Vec::new();
    for (index, role) in roles {
        let Some(mut batches) = role.batches(size) else { continue };
        while sent.len() < most
            && let Some(mut batch) = batches.next().await
        {
            send_streams(channel, *index, &mut batch).await?;
            sent.push((*index, batch));
        }
    }
    within(STEP_TIMEOUT, channel.send(&Message::End, &[])).await?;
    Ok(sent)
}

async fn offer(
    channel: &Channel,
    roles: &[Arc<Role>],
    own: Vec<(SocketUse, BorrowedFd<'_>)>,
) -> Result<(), HandoverError> {
    let mut ports = Vec::new();
    for (index, role) in roles.iter().enumerate() {
        ports.extend(role.port().transpose()?.map(|it| (SocketUse::Role(index), it)));
        ports.extend(role.agent_check().transpose()?.map(|it| (SocketUse::AgentCheck(index), it)));
    }
    let sockets =
        Vec::from_iter(ports.iter().map(|(purpose, it)| (*purpose, it.as_fd())).chain(own));
    for some in sockets.chunks(MAX_DESCRIPTORS) {
        let (uses, descriptors): (_, Vec<_>) = some.iter().copied().unzip();
        channel.send(&Message::Sockets { uses }, &descriptors).await?;
    }
    let roles = roles.iter().map(|role| OfferedRole {
        name: role.name.clone(),
        connections: role.held().connections,
        left_behind: role.left_behind().connections,
        ha: role.is_ha,
        server: role.offered_server(),
        listener: role.offered_listener(),
    });
    let version = VERSION;
    let pid = std::process::id();
    channel
        .send(&Message::Offer { version, pid, roles: roles.collect(), takes_close: true }, &[])
        .await
}

/// Keeps roles paused. They serve again when this is dropped, unless they have been retired.
struct Pause(Offered);

impl Pause {
    fn begin(roles: Offered) -> Self {
        roles.iter().for_each(|(_, role)| role.set_stage(Stage::Paused));
        Self(roles)
    }

    fn retire(mut self) -> Offered {
        self.0.iter().for_each(|(_, role)| role.set_stage(Stage::Retired));
        std::mem::take(&mut self.0)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.iter().for_each(|(_, role)| role.set_stage(Stage::Serving));
    }
}
