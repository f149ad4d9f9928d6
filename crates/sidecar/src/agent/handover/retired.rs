//! The predecessor's side after the commit: it sends the rest of the streams, winds each retired role down,
//! and reports what that still holds.

use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use zklb_log::{info, plural, warn};
use zklb_server::extension::{Held, Stage};

use super::channel::{Channel, unexpected, within};
use super::link::{Links, Offered};
use super::message::Message;
use super::{BATCH_SIZE, POLL_BACKOFF, PREPARE_TIMEOUT, STEP_TIMEOUT};
use crate::agent::error::HandoverError;
use crate::agent::role::Role;
use crate::relay::batches::Batch;

/// If connections are still here this long after the commit, the predecessor logs why it has not exited.
const LOG_REMAINING_AFTER: Duration = Duration::from_secs(1);
/// How often a retired role reloads its TLS files.
const REVOCATION_CHECK: Duration = Duration::from_secs(1);

/// The process or the roles that have taken over.
pub(super) struct Successor {
    channel: Channel,
    /// Set if it confirms each batch. It is true while a batch is unconfirmed.
    owes_receipt: Option<watch::Sender<bool>>,
}

impl Successor {
    pub(super) fn new(channel: Channel, confirms_batches: bool) -> Self {
        Self { channel, owes_receipt: confirms_batches.then(watch::Sender::default) }
    }

    fn set_owes_receipt(&self, owes: bool) {
        self.owes_receipt.iter().for_each(|it| _ = it.send_replace(owes));
    }

    /// Waits until it has adopted the last batch. Returns false if it has stalled.
    async fn has_caught_up(&self) -> bool {
        let Some(mut owes) = self.owes_receipt.as_ref().map(watch::Sender::subscribe) else {
            return true;
        };
        timeout(STEP_TIMEOUT, owes.wait_for(|owes| !owes)).await.is_ok()
    }

    /// Sends all the streams of `roles` that can be sent, and returns whether there were any. It suspends no batch
    /// before the last has been adopted, so that a successor which stalls holds up one at most.
    async fn send_all(&self, roles: &Offered) -> Result<bool, HandoverError> {
        let mut has_sent = false;
        for (index, role) in roles {
            let Some(mut batches) = role.batches(BATCH_SIZE) else { continue };
            loop {
                if !self.has_caught_up().await {
                    return Ok(has_sent);
                }
                let Some(mut batch) = batches.next().await else { break };
                self.set_owes_receipt(true);
                send_streams(&self.channel, *index, &mut batch).await?;
                if let Some(server) = role.server().filter(|_| !role.stop.is_cancelled()) {
                    server.add_successor_connections(batch.len());
                }
                batch.release();
                has_sent = true;
            }
        }
        Ok(has_sent)
    }
}

pub(super) async fn send_streams(
    channel: &Channel,
    role: usize,
    batch: &mut Batch,
) -> Result<(), HandoverError> {
    let (streams, sockets) = batch.contents();
    within(STEP_TIMEOUT, channel.send(&Message::Streams { role, streams }, &sockets)).await
}

/// Supervises retired roles until they have ended. If the successor goes away, they drain as if they had been stopped.
/// Any `links` go to the successor first.
pub(super) async fn supervise(successor: Successor, roles: Offered, links: Option<Links>) {
    let replaced = parking_lot::Mutex::new(Vec::new());
    let listen = async {
        loop {
            let (message, _) = successor.channel.receive().await?;
            let find = |wanted| roles.iter().filter(move |(index, _)| *index == wanted);
            match message {
                Message::Holding => successor.set_owes_receipt(false),
                Message::Registered { role } => replaced.lock().push(role),
                Message::Stopping { role } => find(role).for_each(|(_, role)| stop(role)),
                Message::Close { role } => {
                    find(role)
                        .filter_map(|(_, role)| role.server())
                        .for_each(|it| it.close_streams());
                }
                _ => return Err(unexpected()),
            }
        }
    };
    let outcome = tokio::select! {
        biased;
        outcome = send_remaining_streams(&successor, roles.clone(), links, |index| replaced.lock().contains(&index)) => outcome,
        outcome = listen => outcome,
        never = follow_revocations(&roles) => match never {},
    };
    if let Err(error) = outcome {
        let left = roles.iter().map(|(_, role)| role.held().connections).sum::<u32>();
        if left > 0 {
            warn!("draining the {} still here, since {error}", plural(left, "connection"));
        }
        for (_, role) in &roles {
            if role.held().connections == 0 { role.end.cancel() } else { stop(role) }
        }
    }
}

/// A retired role keeps its TLS streams, but an operator's SIGHUP goes to the successor. So the role reloads its TLS
/// files by itself, in order to learn of revocations. It leaves any error in them for the successor to report.
async fn follow_revocations(roles: &Offered) -> Infallible {
    loop {
        sleep(REVOCATION_CHECK).await;
        let open = roles.iter().filter(|(_, role)| role.held().connections > 0);
        let reloads = Vec::from_iter(open.filter_map(|(_, role)| role.reload_tls.clone()));
        let _ = spawn_blocking(move || reloads.iter().for_each(|reload| _ = reload())).await;
    }
}

fn stop(role: &Role) {
    role.server().inspect(|server| server.set_successor_connections(0));
    role.stop.cancel();
}

/// Sends the open streams, and then those of the connections that were still in their handshake. Ends each role once it
/// is empty. Streams with TLS cannot be sent, and keep their role running until they end.
async fn send_remaining_streams(
    successor: &Successor,
    mut roles: Offered,
    links: Option<Links>,
    is_replaced: impl Fn(usize) -> bool,
) -> Result<(), HandoverError> {
    let channel = &successor.channel;
    if successor.owes_receipt.is_some() {
        successor.send_all(&roles).await?;
        within(STEP_TIMEOUT, channel.send(&Message::End, &[])).await?;
    }
    let began = Instant::now();
    let mut backoff = POLL_BACKOFF;
    let mut reported = Vec::new();
    let mut has_logged = false;
    while !roles.is_empty() {
        if let Some(links) = &links {
            links.pass_on(channel, &roles).await?;
        }
        sleep(backoff.next_exact()).await;
        if successor.send_all(&roles).await? {
            reported.clear();
        }
        for (index, role) in &roles {
            // If ZooKeeper is away, the successor cannot replace the record, and waiting longer would not save it.
            if is_replaced(*index) || began.elapsed() >= PREPARE_TIMEOUT {
                role.set_stage(Stage::Replaced);
                // In this order, so that a connection which is admitted meanwhile is not missed.
                if !role.may_admit() && role.held().connections == 0 {
                    role.end.cancel();
                }
            }
        }
        let ended = roles.extract_if(.., |(_, role)| role.end.is_cancelled());
        let mut remaining = Vec::from_iter(ended.map(|(index, _)| (index, Held::default())));
        remaining.extend(roles.iter().map(|(index, role)| (*index, role.held())));
        let left = remaining.iter().map(|(_, held)| held.connections).sum::<u32>();
        if left > 0
            && began.elapsed() >= LOG_REMAINING_AFTER
            && !std::mem::replace(&mut has_logged, true)
        {
            info!("staying for {} with TLS or no server yet", plural(left, "connection"));
        }
        if remaining != reported {
            let message = Message::Remaining {
                remaining: remaining
                    .iter()
                    .map(|(index, held)| (*index, held.connections))
                    .collect(),
                finishing: remaining.iter().map(|(index, held)| (*index, held.finishing)).collect(),
            };
            within(STEP_TIMEOUT, channel.send(&message, &[])).await?;
            reported = remaining;
        }
    }
    Ok(())
}
