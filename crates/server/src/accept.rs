//! Taking connections in, for as long as there are descriptors to serve them.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::warn;

use crate::socket::Room;

/// The pause after a failed accept, which is nearly always for want of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Runs `greet` for each connection, as a task in `connections`.
pub(crate) async fn accept<Task: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    room: Room,
    connections: &mut JoinSet<()>,
    greet: impl Fn(TcpStream, SocketAddr) -> Task,
) -> Infallible {
    let mut failing = false;
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < room.sockets => match accepted {
                Ok((stream, peer)) => {
                    failing = false;
                    connections.spawn(greet(stream, peer));
                }
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        warn!("cannot accept connections for now: {error}");
                    }
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}
