//! Finding a server for a connection on the tokio runtime, where a search can wait, shake hands and try again.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::Waker;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::Instrument;
use zklb_client::ConnectError;
use zklb_client::relay::{EarlyData, StreamGuard};
use zklb_log::access::{Ending, Peer};
use zklb_log::warn;
use zklb_protocols::database::{Login, Step};
use zklb_registry::Address;
use zklb_wire::Origin;

use crate::listener::connection::Connection;
use crate::listener::database::session::TargetReply;
use crate::listener::database::{login, steps};
use crate::listener::guard::ListenerGuard;
use crate::listener::pending::{FirstBytes, PendingConnection, Shared, origin_of};
use crate::relay::Relay;
use crate::relay::end::End;
use crate::relay::jobs::Jobs;
use crate::relay::lent::Lent;

/// A connection that needs a server.
pub(crate) enum Search {
    /// The connection has had no server yet.
    First(PendingConnection),
    /// Another server is to be put under the open connection. It keeps the old one until the new one has taken it.
    Switch(Box<Relay<ListenerGuard>>),
    /// A database's session is to be opened on another server than `source`, while its connection goes on.
    Target {
        shared: Arc<Shared>,
        login: Login,
        origin: Origin,
        source: Address,
        reply: TargetReply,
        /// Has the connection look at the reply.
        waker: Waker,
    },
    /// A database's connection needs a conversation with a server.
    Step(Step, Box<Relay<ListenerGuard>>),
}

/// A connection to a server, with the bytes that have been read from it.
struct Found {
    stream: StreamGuard,
    server: End,
    greeting: Bytes,
}

/// Why a search has found no server.
#[derive(Debug, thiserror::Error)]
enum SearchError {
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Socket(#[from] std::io::Error),
}

/// Runs each search that is `waiting`, and puts its connection back on the relay's threads.
pub(super) async fn run_all(
    mut waiting: mpsc::UnboundedReceiver<Search>,
    jobs: &Jobs,
) -> Infallible {
    let mut searches = JoinSet::new();
    loop {
        tokio::select! {
            Some(search) = waiting.recv() => drop(searches.spawn(search.run().in_current_span())),
            // A search fails to join only if a custom policy has panicked.
            Some(joined) = searches.join_next() => if let Ok(Some(relay)) = joined {
                jobs.start(Connection::Open(relay));
            }
        }
    }
}

impl Search {
    async fn run(self) -> Option<Relay<ListenerGuard>> {
        match self {
            Self::First(pending) if let Some(databases) = pending.shared().databases.clone() => {
                Box::pin(login::run(pending, &databases)).await
            }
            Self::Step(step, relay) => Box::pin(steps::take(step, relay)).await,
            Self::Target { shared, login, origin, source, mut reply, waker } => {
                let prepare = shared.databases.as_ref()?.prepare(
                    &shared.connector,
                    &login,
                    origin,
                    vec![source],
                );
                let prepared = tokio::select! {
                    prepared = Box::pin(prepare) => prepared,
                    () = reply.closed() => return None,
                };
                let _ = reply.send(prepared);
                waker.wake();
                None
            }
            Self::First(pending) => place(pending).await,
            Self::Switch(mut relay) => {
                let origin = origin_of(&relay.ends.client, relay.history.arrival.client);
                match find(&relay.guard.shared.clone(), origin, None).await {
                    Ok(Found { stream, server, greeting }) => {
                        relay.guard.switch_to(stream, &greeting);
                        relay.switch_server(server, greeting);
                    }
                    Err(error) => {
                        warn!("the connection from {} stays on its server: {error}", origin.source);
                        relay.guard.stream.stay();
                    }
                }
                Some(*relay)
            }
        }
    }
}

/// Finds a connection its first server.
async fn place(mut pending: PendingConnection) -> Option<Relay<ListenerGuard>> {
    let shared = pending.shared().clone();
    let early = shared.connector.wants_early_data().then(Arc::<EarlyData>::default);
    let finding = find(&shared, pending.origin(), early.clone());
    let reading = early.as_ref().map(|early| Box::pin(read_early(&mut pending.end, early)));
    let found = tokio::select! {
        biased;
        Some(Err(_)) = OptionFuture::from(reading) => None,
        found = finding => Some(found),
    };
    let is_sent = early.as_ref().is_some_and(|it| it.sent_at().is_some());
    match found {
        Some(Ok(Found { stream, server, greeting })) => {
            let bytes = early.map(|it| it.bytes()).unwrap_or_default();
            let first = if is_sent { FirstBytes::Sent(bytes) } else { FirstBytes::Unsent(bytes) };
            return Some(pending.join(first, (server, greeting), stream));
        }
        Some(Err(error)) if is_sent => {
            warn!(
                "reset the connection from {}, whose first bytes may have arrived: {error}",
                pending.client()
            );
            pending.reset(Ending::ServerDead);
        }
        Some(Err(error)) => {
            warn!("closed the connection from {}: {error}", pending.client());
            pending.close(Ending::NoServer);
        }
        None => pending.reset(Ending::Reset(Peer::Client)),
    }
    None
}

/// Offers the `client`'s first bytes to the search. It fails if the client has reset its connection.
async fn read_early(client: &mut End, early: &EarlyData) -> std::io::Result<()> {
    let Ok(mut client) = Lent::new(client) else { return Ok(()) };
    let mut buffer = [0; EarlyData::LIMIT];
    if let read @ 1.. = client.read(&mut buffer).await? {
        early.offer(Bytes::copy_from_slice(&buffer[..read]));
    }
    Ok(())
}

async fn find(
    shared: &Shared,
    origin: Origin,
    early: Option<Arc<EarlyData>>,
) -> Result<Found, SearchError> {
    let connecting = shared.connector.connect_for(origin.source, origin.destination, early);
    let (stream, transport, greeting) = connecting.await?;
    Ok(Found { stream, server: End::from_tokio(transport)?, greeting })
}
