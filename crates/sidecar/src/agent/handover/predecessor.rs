//! The predecessor's side of a hand-over: it offers its roles, sends their streams, and winds the roles down.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;
use zklb_server::extension::Stage;

use super::channel::{Channel, MAX_DESCRIPTORS, unexpected, within};
use super::link::{Links, Offered};
use super::message::{Message, OfferedRole, SocketUse, VERSION};
use super::retired::{send_streams, supervise, suspend};
use super::{InProcess, PREPARE_TIMEOUT, STEP_TIMEOUT};
use crate::agent::Task;
use crate::agent::error::HandoverError;
use crate::agent::role::Role;
use crate::relay::jobs::Batch;

const BATCH_SIZE: usize = MAX_DESCRIPTORS / 2;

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
    /// New roles of this process, which find their streams here.
    Reload(InProcess),
    /// Another process, which also gets this one's own sockets and its links.
    Process(Vec<(SocketUse, BorrowedFd<'a>)>, Links),
}

pub(in crate::agent) struct HandedOver {
    pub(in crate::agent) roles: usize,
    pub(in crate::agent) streams: usize,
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
    let takes_links = match request.first {
        Ok(Message::TakeOver { version: VERSION.., takes_links }) => takes_links,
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
    let (in_process, sockets, links) = match recipient {
        Recipient::Reload(in_process) => (Some(in_process), Vec::new(), None),
        Recipient::Process(sockets, links) => (None, sockets, takes_links.then_some(links)),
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
    let mut batches = suspend(&pause.0, BATCH_SIZE).await;
    for ((index, _), batches) in pause.0.iter().zip(&mut batches).filter(|_| in_process.is_none()) {
        for batch in batches {
            send_streams(&channel, *index, batch).await?;
        }
    }
    within(STEP_TIMEOUT, channel.send(&Message::End, &[])).await?;
    let (Message::Holding, _) = within(STEP_TIMEOUT, channel.receive()).await? else {
        return Err(unexpected());
    };
    let counts = Vec::from_iter(batches.iter().map(|it| it.iter().map(Batch::len).sum::<usize>()));
    // After a reload, the links count toward the new roles themselves.
    let held = |role: &Role| match in_process {
        Some(_) => role.held().without(role.left_behind()),
        None => role.held(),
    };
    let remaining = (pause.0.iter().zip(&counts))
        .map(|((index, role), sent)| (*index, held(role).connections.saturating_sub(*sent as u32)));
    let commit = Message::Commit { remaining: remaining.collect() };
    if let Some(in_process) = &in_process {
        for ((index, _), batches) in pause.0.iter().zip(batches.drain(..)) {
            in_process
                .lock()
                .extend(batches.into_iter().map(|batch| (*index, batch.into_streams())));
        }
    }
    within(STEP_TIMEOUT, channel.send(&commit, &[])).await?;

    let retired = pause.retire();
    for ((_, role), sent) in retired.iter().zip(&counts) {
        role.server().inspect(|server| server.set_successor_connections(*sent as u32));
    }
    batches.into_iter().flatten().for_each(Batch::release);
    for (_, role) in &dropped {
        role.server().inspect(|server| server.set_removed());
        role.stop.cancel();
    }
    Ok(HandedOver {
        roles: retired.len(),
        streams: counts.iter().sum(),
        task: AbortOnDropHandle::new(tokio::spawn(supervise(channel, retired, links))),
    })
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
