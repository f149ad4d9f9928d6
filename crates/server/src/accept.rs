//! Taking connections in, and making room for them among those that stall.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use zklb_log::warn;

use crate::lobby::{Lobby, Place};
use crate::room::Room;

/// The pause after a failed accept, which is nearly always for want of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How often it looks whether hellos have made room.
const ROOM_PAUSE: Duration = Duration::from_millis(5);

/// A connection from which nothing has been read.
pub(crate) struct Caller {
    pub(crate) socket: TcpStream,
    pub(crate) peer: SocketAddr,
    pub(crate) place: Place,
}

/// Runs `greet` for each connection, as a task in `connections`.
pub(crate) async fn accept<Task: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    (room, max_handshakes): (Room, usize),
    connections: &mut JoinSet<()>,
    greet: impl Fn(Caller) -> Task,
) -> Infallible {
    let (lobby, mut failing) = (Arc::<Lobby>::default(), false);
    loop {
        let accepted = tokio::select! {
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let (socket, peer) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    warn!("cannot accept connections for now: {error}");
                }
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        failing = false;
        while connections.try_join_next().is_some() {}
        while connections.len() >= room.sockets || lobby.len() >= max_handshakes {
            if let Some(source) = lobby.evict(Instant::now()) {
                warn!("closing a connection from {source} that has not said hello, to make room");
            }
            let _ = timeout(ROOM_PAUSE, connections.join_next()).await;
        }
        connections.spawn(greet(Caller {
            socket,
            peer,
            place: lobby.enter(peer.ip(), Instant::now()),
        }));
    }
}
