//! The conversation between a key's owner and its next one: a hello and a welcome, and then one request and its reply.
//!
//! Anybody who can reach the port can begin it. But nothing comes of it without the secret of the owner's claim.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tracing::debug;
use zklb_net::sys::Transport;
use zklb_registry::{Address, KeyName};
use zklb_wire::{
    Ask, Frame, Hello, KeyHandover, Link, MAX_HELLO, Metadata, Role, SessionId, Status, WantedKey,
};

use super::host::Host;
use super::life::Origin;
use crate::session::failure::Failure;
use crate::state::State;
use crate::state::counter::Counted;
use crate::state::memory::Charge;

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
    pub(super) async fn hand_over(&mut self, key: KeyHandover) -> Result<(), Failure> {
        let mut metadata = Metadata::default();
        if self.prefers_zone {
            metadata.insert(PREFERS_ZONE, "");
        }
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
        let (frame, _charge) = read_request(&host.state, &mut link).await?;
        let Frame::Request { id, metadata, payload, .. } = frame else {
            return Err(OUT_OF_PLACE.into());
        };
        let key = KeyHandover::decode(payload)?;
        while_alive(&mut link, adopt(host, &name, key, metadata.get(PREFERS_ZONE).is_some()))
            .await??;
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

async fn read_request(
    state: &State,
    link: &mut Link<Transport>,
) -> Result<(Frame, Option<Charge>), Failure> {
    let limit = state.config.max_frame.saturating_add(KeyHandover::MAX_OVERHEAD);
    link.open(Role::Server, HEARTBEAT, limit, state.started);
    link.pause_frames_over(UNCHARGED);
    let mut charge = None;
    loop {
        let next = poll_fn(|cx| match link.poll_recv(cx) {
            Poll::Ready(frame) => Poll::Ready(frame.map(Some)),
            Poll::Pending if link.paused_frame().is_some() => Poll::Ready(Ok(None)),
            Poll::Pending => link.drive(cx, true).map(|()| Poll::Pending)?,
        });
        if let Some(frame) = next.await? {
            return Ok((frame, charge));
        }
        charge = Some(state.memory.clone().reserve(link.paused_frame().unwrap_or(0)).await);
        link.resume_frame();
    }
}

/// Starts the key's task, and waits until that owns the key.
async fn adopt(
    host: &Arc<Host>,
    name: &KeyName,
    key: KeyHandover,
    prefers_zone: bool,
) -> Result<(), Failure> {
    let (done, is_done) = oneshot::channel();
    let mut origin = Origin::Handover { key, prefers_zone, done };
    // A session may just be looking for the key, or the key may have left here only a moment ago.
    while let Err((mut earlier, unused)) = host.start(name, origin).await {
        origin = unused;
        while earlier.changed().await.is_ok() {}
    }
    Ok(is_done.await.map_err(|_| "the claim no longer stands")?)
}
