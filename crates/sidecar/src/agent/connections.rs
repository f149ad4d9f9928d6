//! Listing and closing streams, on both sides of the control socket.

use std::path::Path;
use std::time::Duration;

use super::control;
use super::error::{AgentError, HandoverError};
use super::handover::channel::{Channel, unexpected, within};
use super::handover::message::Message;
use crate::relay::history::LiveConnection;
use crate::relay::threads::{Inboxes, Inspection};

/// This is long, because an agent does not answer during a reload or a hand-over.
const ANSWER_WITHIN: Duration = Duration::from_secs(40);
const BATCH_SIZE: usize = 1000;

/// Asks the agent at the control socket `path` to list or close streams, and returns those streams. The caller must
/// run as the same user as the agent.
pub async fn inspect(
    path: &Path,
    inspection: Inspection,
) -> Result<Vec<LiveConnection>, AgentError> {
    let channel = control::connect(path).await;
    let channel = channel.map_err(|cause| AgentError::Control { path: path.into(), cause })?;
    let request = match inspection {
        Inspection::List => Message::ListConnections,
        Inspection::Close { client, service } => Message::CloseConnection { client, service },
    };
    let ask = async {
        channel.send(&request, &[]).await?;
        let mut all = Vec::new();
        loop {
            match channel.receive().await?.0 {
                Message::Connections { connections } => all.extend(connections),
                Message::End => return Ok(all),
                Message::Refused { reason } => return Err(HandoverError::Refused(reason)),
                _ => return Err(unexpected()),
            }
        }
    };
    within(ANSWER_WITHIN, ask).await.map_err(AgentError::Inspection)
}

/// The inspection that `message` requests, or `None` for a message of the hand-over.
pub(super) fn inspection(message: &Message) -> Option<Inspection> {
    match message {
        Message::ListConnections => Some(Inspection::List),
        Message::CloseConnection { client, service } => {
            Some(Inspection::Close { client: *client, service: service.clone() })
        }
        _ => None,
    }
}

/// Carries out `inspection`, and sends the result. Gives up if the peer has gone or does not read.
pub(super) async fn answer(channel: &Channel, inspection: Inspection, relays: &Inboxes) {
    let answer = async {
        for some in relays.inspect(inspection).await.chunks(BATCH_SIZE) {
            channel.send(&Message::Connections { connections: some.into() }, &[]).await?;
        }
        channel.send(&Message::End, &[]).await
    };
    let _ = within(ANSWER_WITHIN, answer).await;
}
