//! The conversation between a key's owner and its next one: a hello and a welcome, the secret of the owner's claim as credentials, and then one
//! request and its reply.
//!
//! Anybody who can reach the port can begin it. But without that secret nothing comes of it, and no large frame is read.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::debug;
use zklb_net::sys::Transport;
use zklb_registry::{Address, Claim, KeyName};
use zklb_wire::{
    Ask, Frame, Hello, KeyHandover, Link, LinkError, MAX_HELLO, Metadata, Reason, Role, SessionId,
    Status, WantedKey,
};

use super::host::Host;
use super::life::Origin;
use crate::session::failure::Failure;
use crate::state::State;
use crate::state::counter::Counted;

/// Sessions wait for the hand-over, so a silent peer is given up after three of these.
const HEARTBEAT: Duration = Duration::from_millis(400);
const DIAL_WITHIN: Duration = Duration::from_millis(1500);
/// The longest that either side stays in the conversation once it is open.
const FINISH_WITHIN: Duration = Duration::from_secs(10);
/// A hand-over of up to this size is not charged to the server's limit on buffers.
const UNCHARGED: usize = 16 * 1024;
/// The request says by this key of its metadata that the key is to stay in its zone.
const PREFERS_ZONE: &str = "prefers-zone";
const OUT_OF_PLACE: &str = "a frame came out of place";
const NO_CLAIM: &str = "its claim does not stand";

/// A refusal that is part of normal work: the peer has too much load, is full, or drains.
#[derive(Debug, thiserror::Error)]
#[error("it has no room")]
pub(super) struct NoRoom;

/// A server that has agreed to take a key.
pub(super) struct Peer {
    link: Link<Transport>,
    prefers_zone: bool,
}

impl Peer {
    /// Fails unless the server's load is at or under `ceiling`.
    pub(super) async fn dial(
        state: &State,
        address: &Address,
        key: &KeyName,
        ceiling: f64,
        prefers_zone: bool,
    ) -> Result<Self, Failure> {
        let name = Bytes::copy_from_slice(key.as_str().as_bytes());
        let hello = Hello {
            session: SessionId::from_bytes([0; 16]),
            heartbeat: HEARTBEAT,
            ask: Ask::Session { ceiling },
            service: state.service().into(),
            zone: String::new(),
            state: Bytes::new(),
            stream: None,
            capabilities: Default::default(),
            key: Some(WantedKey { name, ticket: 0, is_handover: true }),
        };
        let greet = async {
            let socket = zklb_net::connect(address).await?;
            socket.set_nodelay(true)?;
            let transport = match &state.config.peer_tls {
                Some(tls) => zklb_net::tls::connect(tls, address.host().as_str(), socket).await?,
                None => Transport::Plain(socket),
            };
            let mut link = Link::new(transport, MAX_HELLO);
            link.queue(hello.into());
            match link.recv().await? {
                Frame::Welcome { .. } => {
                    link.open(Role::Client, HEARTBEAT, MAX_HELLO, state.started)
                }
                Frame::Refusal {
                    reason: Reason::AboveCeiling | Reason::Full | Reason::Draining,
                    ..
                } => return Err(NoRoom.into()),
                Frame::Refusal { message, .. } => return Err(format!("it said {message:?}").into()),
                _ => return Err(OUT_OF_PLACE.into()),
            }
            Ok(Self { link, prefers_zone })
        };
        timeout(DIAL_WITHIN, greet).await?
    }

    /// Keeps the heartbeat during `work`, and fails if the peer goes first.
    pub(super) async fn while_alive<T>(
        &mut self,
        work: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        while_alive(&mut self.link, work).await
    }

    /// After a failure, the peer may still have taken the key or be about to.
    pub(super) async fn hand_over(
        &mut self,
        claim: &Claim,
        key: KeyHandover,
    ) -> Result<(), Failure> {
        let mut metadata = Metadata::default();
        if self.prefers_zone {
            metadata.insert(PREFERS_ZONE, "");
        }
        self.link.queue(Frame::Credentials(claim.to_bytes().into()));
        self.link.queue(Frame::Request { id: 1, timeout: None, metadata, payload: key.encode() });
        match timeout(FINISH_WITHIN, self.link.recv()).await?? {
            Frame::Reply { status: Status::Ok, .. } => Ok(()),
            _ => Err(OUT_OF_PLACE.into()),
        }
    }
}

async fn while_alive<T>(
    link: &mut Link<Transport>,
    work: impl Future<Output = T>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        frame = link.recv() => Err(frame.map_or_else(Failure::from, |_| OUT_OF_PLACE.into())),
    }
}

/// The next owner's side. It hangs up if it does not take the key.
pub(super) async fn receive(
    host: &Arc<Host>,
    key: &[u8],
    mut link: Link<Transport>,
    counted: Counted,
) {
    let take = async {
        let name = KeyName::from_bytes(key)?;
        let limit = host.state.config.max_frame.saturating_add(KeyHandover::MAX_OVERHEAD);
        link.open(Role::Server, HEARTBEAT, limit, host.state.started);
        link.pause_frames_over(UNCHARGED);
        let Some(Frame::Credentials(claim)) = next_small(&mut link).await? else {
            return Err(OUT_OF_PLACE.into());
        };
        let claim = Claim::from_bytes(&claim).ok_or("its claim is malformed")?;
        let (frame, _charge) = match next_small(&mut link).await? {
            Some(frame) => (frame, None),
            None if host.term().await.owner.stands(&name, &claim).await? => {
                let charge =
                    host.state.memory.clone().reserve(link.paused_frame().unwrap_or(0)).await;
                link.resume_frame();
                (link.recv().await?, Some(charge))
            }
            None => return Err(NO_CLAIM.into()),
        };
        let Frame::Request { id, metadata, payload, .. } = frame else {
            return Err(OUT_OF_PLACE.into());
        };
        let (done, is_done) = oneshot::channel();
        let prefers_zone = metadata.get(PREFERS_ZONE).is_some();
        let origin =
            Origin::Handover { claim, key: KeyHandover::decode(payload)?, prefers_zone, done };
        let adopt = async {
            start_when_free(host, &name, origin).await;
            is_done.await.map_err(|_| NO_CLAIM)
        };
        while_alive(&mut link, adopt).await??;
        drop(counted);
        link.send(Frame::Reply { id, status: Status::Ok, payload: Bytes::new() }).await?;
        // The owner hangs up first, which keeps a reset from overtaking the reply.
        let _ = link.recv().await;
        Ok::<_, Failure>(())
    };
    if let Ok(Err(cause)) = timeout(FINISH_WITHIN, take).await {
        debug!("a key was not taken over: {cause}");
    }
}

/// The next frame, or `None` if the link has paused at a large one.
async fn next_small(link: &mut Link<Transport>) -> Result<Option<Frame>, LinkError> {
    poll_fn(|cx| match link.poll_recv(cx) {
        Poll::Ready(frame) => Poll::Ready(frame.map(Some)),
        Poll::Pending if link.paused_frame().is_some() => Poll::Ready(Ok(None)),
        Poll::Pending => link.drive(cx, true).map(|()| Poll::Pending)?,
    })
    .await
}

/// The key may still have a task here: a session is just looking for it, or it has left only a moment ago.
async fn start_when_free(host: &Arc<Host>, name: &KeyName, mut origin: Origin) {
    while let (mut earlier, Some(unused)) = host.start(name, origin).await {
        origin = unused;
        while earlier.changed().await.is_ok() {}
    }
}
