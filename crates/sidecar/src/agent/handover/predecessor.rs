//! The predecessor's side of a hand-over: it offers its roles, sends their streams, and winds the roles down.

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use zklb_log::{info, plural, warn};
use zklb_net::Backoff;
use zklb_server::extension::Stage;

use super::PREPARE_TIMEOUT;
use super::channel::{Channel, MAX_DESCRIPTORS, unexpected, within};
use super::message::{Message, OfferedRole, SocketUse, VERSION};
use crate::agent::Task;
use crate::agent::error::HandoverError;
use crate::agent::role::Role;
use crate::relay::jobs::Batch;

/// How long the predecessor waits for any one step. Its streams are suspended during most steps.
const STEP_TIMEOUT: Duration = Duration::from_secs(2);
const BATCH_SIZE: usize = MAX_DESCRIPTORS / 2;
/// The pauses between looks for streams that have opened since the commit.
const POLL_BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(200));
/// If connections are still here this long after the commit, the predecessor logs why it has not exited.
const LOG_REMAINING_AFTER: Duration = Duration::from_secs(1);
/// How often a retired role reloads its TLS files.
const REVOCATION_CHECK: Duration = Duration::from_secs(1);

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
}

pub(in crate::agent) struct HandedOver {
    pub(in crate::agent) roles: usize,
    pub(in crate::agent) streams: usize,
    /// Ends each role that was handed over, once it has no connections left.
    pub(in crate::agent) task: Task,
}

/// Offers `roles` and the process's own `sockets` to the successor. Roles that the successor does not take are stopped.
/// If this fails or is cancelled, all roles go on as before.
pub(in crate::agent) async fn hand_over(
    Request { channel, first }: Request,
    roles: &[Arc<Role>],
    sockets: Vec<(SocketUse, BorrowedFd<'_>)>,
) -> Result<HandedOver, HandoverError> {
    within(STEP_TIMEOUT, offer(&channel, first, roles, sockets)).await?;
    let (Message::Ready { roles: wanted }, _) =
        within(3 * PREPARE_TIMEOUT, channel.receive()).await?
    else {
        return Err(unexpected());
    };
    let (taken, dropped): (Vec<_>, Vec<_>) =
        roles.iter().cloned().enumerate().partition(|(index, _)| wanted.contains(index));

    let pause = Pause::begin(taken);
    let mut batches = suspend(&pause.0).await;
    for ((index, _), batches) in pause.0.iter().zip(&mut batches) {
        for batch in batches {
            send_streams(&channel, *index, batch).await?;
        }
    }
    within(STEP_TIMEOUT, channel.send(&Message::End, &[])).await?;
    let (Message::Holding, _) = within(STEP_TIMEOUT, channel.receive()).await? else {
        return Err(unexpected());
    };
    let counts = Vec::from_iter(batches.iter().map(|it| it.iter().map(Batch::len).sum::<usize>()));
    let remaining = (pause.0.iter().zip(&counts))
        .map(|((index, role), sent)| (*index, role.connections().saturating_sub(*sent as u32)));
    within(STEP_TIMEOUT, channel.send(&Message::Commit { remaining: remaining.collect() }, &[]))
        .await?;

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
        task: AbortOnDropHandle::new(tokio::spawn(supervise_retired(channel, retired))),
    })
}

async fn offer(
    channel: &Channel,
    first: Result<Message, HandoverError>,
    roles: &[Arc<Role>],
    own: Vec<(SocketUse, BorrowedFd<'_>)>,
) -> Result<(), HandoverError> {
    match first {
        Ok(Message::TakeOver { version: VERSION.. }) => {}
        Ok(_) | Err(HandoverError::Malformed(_)) => {
            let reason =
                format!("it takes only a request to take over, in version {VERSION} or later");
            channel.send(&Message::Refused { reason }, &[]).await?;
            return Err(HandoverError::Malformed("no request to take over".into()));
        }
        Err(error) => return Err(error),
    }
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
        connections: role.connections(),
        ha: role.is_ha,
        server: role.offered_server(),
    });
    let version = VERSION;
    let pid = std::process::id();
    channel.send(&Message::Offer { version, pid, roles: roles.collect() }, &[]).await
}

/// Roles with their indices in the offer.
type Offered = Vec<(usize, Arc<Role>)>;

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

async fn suspend(roles: &Offered) -> Vec<Vec<Batch>> {
    join_all(roles.iter().map(|(_, role)| role.suspend(BATCH_SIZE))).await
}

async fn send_streams(
    channel: &Channel,
    role: usize,
    batch: &mut Batch,
) -> Result<(), HandoverError> {
    let (streams, sockets) = batch.contents();
    within(STEP_TIMEOUT, channel.send(&Message::Streams { role, streams }, &sockets)).await
}

/// Supervises retired roles until they have ended. If the successor goes away, they drain as if they had been stopped.
async fn supervise_retired(channel: Channel, roles: Offered) {
    let replaced = parking_lot::Mutex::new(Vec::new());
    let listen = async {
        loop {
            let (message, _) = channel.receive().await?;
            let find = |wanted| roles.iter().filter(move |(index, _)| *index == wanted);
            match message {
                Message::Registered { role } => replaced.lock().push(role),
                Message::Stopping { role } => find(role).for_each(|(_, role)| stop(role)),
                _ => return Err(unexpected()),
            }
        }
    };
    let outcome = tokio::select! {
        biased;
        outcome = send_remaining_streams(&channel, roles.clone(), |index| replaced.lock().contains(&index)) => outcome,
        outcome = listen => outcome,
        never = follow_revocations(&roles) => match never {},
    };
    if let Err(error) = outcome {
        let left = roles.iter().map(|(_, role)| role.connections()).sum::<u32>();
        if left > 0 {
            warn!("draining the {} still here, since {error}", plural(left, "connection"));
        }
        for (_, role) in &roles {
            if role.connections() == 0 { role.end.cancel() } else { stop(role) }
        }
    }
}

/// A retired role keeps its TLS streams, but an operator's SIGHUP goes to the successor. So the role reloads its TLS
/// files by itself, in order to learn of revocations. It leaves any error in them for the successor to report.
async fn follow_revocations(roles: &Offered) -> Infallible {
    loop {
        sleep(REVOCATION_CHECK).await;
        let open = roles.iter().filter(|(_, role)| role.connections() > 0);
        let reloads = Vec::from_iter(open.filter_map(|(_, role)| role.reload_tls.clone()));
        let _ = spawn_blocking(move || reloads.iter().for_each(|reload| _ = reload())).await;
    }
}

fn stop(role: &Role) {
    role.server().inspect(|server| server.set_successor_connections(0));
    role.stop.cancel();
}

/// Sends the streams that open after the commit, from connections that were still in their handshake then. Ends each
/// role once it is empty. Streams with TLS cannot be sent, and keep their role running until they end.
async fn send_remaining_streams(
    channel: &Channel,
    mut roles: Offered,
    is_replaced: impl Fn(usize) -> bool,
) -> Result<(), HandoverError> {
    let began = Instant::now();
    let mut backoff = POLL_BACKOFF;
    let mut reported = Vec::new();
    let mut has_logged = false;
    while !roles.is_empty() {
        sleep(backoff.next_exact()).await;
        for ((index, _), batches) in roles.iter().zip(suspend(&roles).await) {
            for mut batch in batches {
                send_streams(channel, *index, &mut batch).await?;
                batch.release();
            }
        }
        for (index, role) in &roles {
            // If ZooKeeper is away, the successor cannot replace the record, and waiting longer would not save it.
            if is_replaced(*index) || began.elapsed() >= PREPARE_TIMEOUT {
                role.set_stage(Stage::Replaced);
                // The port is checked first, because a role that still has its port may yet accept a connection.
                if role.port().is_none() && role.connections() == 0 {
                    role.end.cancel();
                }
            }
        }
        let ended = roles.extract_if(.., |(_, role)| role.end.is_cancelled());
        let mut remaining = Vec::from_iter(ended.map(|(index, _)| (index, 0)));
        remaining.extend(roles.iter().map(|(index, role)| (*index, role.connections())));
        let left = remaining.iter().map(|(_, left)| left).sum::<u32>();
        if left > 0
            && began.elapsed() >= LOG_REMAINING_AFTER
            && !std::mem::replace(&mut has_logged, true)
        {
            info!("staying for {} with TLS or no server yet", plural(left, "connection"));
        }
        if remaining != reported {
            reported.clone_from(&remaining);
            within(STEP_TIMEOUT, channel.send(&Message::Remaining { remaining }, &[])).await?;
        }
    }
    Ok(())
}
