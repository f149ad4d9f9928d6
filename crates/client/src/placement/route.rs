//! Opening a connection to a server, up to the point at which a hello can be sent.

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;
use zklb_balance::HandshakeTimes;
use zklb_net::sys::{self, Transport};
use zklb_net::tls::ClientTls;
use zklb_registry::Address;
use zklb_wire::{Link, LinkError, MAX_HELLO, Origin};

use super::spares::Spares;
use super::stopwatch::until_woken;
use crate::discovery::filter::Preamble;

/// How a client reaches its servers. All its dials share this.
pub(crate) struct Route {
    pub(super) times: Mutex<HandshakeTimes>,
    pub(super) tls: Option<ClientTls>,
    pub(super) preamble: Option<Preamble>,
    /// Only a relay has these.
    pub(super) spares: Option<Spares>,
    /// When the client was made.
    pub(super) epoch: Instant,
}

/// What is being dialled.
#[derive(Clone, Copy)]
pub(super) enum Peer {
    /// A server that waits for a hello.
    Zklb,
    /// A plain server, which may speak first. Any preamble tells it this origin.
    Plain(Option<Origin>),
}

impl Route {
    /// Opens a connection, with any TLS. It sets `is_accepted` once TCP has connected.
    pub(super) async fn connect(
        &self,
        server: &Address,
        is_accepted: &mut bool,
        peer: Peer,
    ) -> Result<Link<Transport>, LinkError> {
        let opening = match peer {
            Peer::Zklb => zklb_net::connect_with(server, sys::connect_to_write).left_future(),
            Peer::Plain(_) => zklb_net::connect(server).right_future(),
        };
        // The distance matters only until a server has turned out to be near.
        let is_far = self.times.lock().is_far();
        let mut socket = if is_far {
            let (socket, took) = Box::pin(until_woken(opening)).await;
            socket.inspect(|_| self.times.lock().learn_distance(took))?
        } else {
            opening.await?
        };
        *is_accepted = true;
        socket.set_nodelay(true)?;
        if let (Peer::Plain(origin), Some(make)) = (peer, self.preamble) {
            socket.write_all(&make(origin, socket.local_addr()?, socket.peer_addr()?)).await?;
        }
        let transport = match &self.tls {
            // Boxed, so that a plain dial does not carry the state of this handshake.
            Some(tls) => {
                Box::pin(zklb_net::tls::connect(tls, server.host().as_str(), socket)).await?
            }
            None => Transport::Plain(socket),
        };
        Ok(Link::new(transport, MAX_HELLO))
    }
}
