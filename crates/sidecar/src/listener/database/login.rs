//! A client's connection from its accept until it can be relayed: any TLS, the choice of a server, and PostgreSQL's
//! login.

mod postgres;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::time::timeout;
use zklb_client::relay::RelayConnector;
use zklb_log::access::{self, Ending};
use zklb_log::warn;
use zklb_net::{Backoff, tls};
use zklb_protocols::database::{Database, Error, Link};
use zklb_protocols::{Peer, StreamProtocol, alpn};
use zklb_registry::Address;
use zklb_wire::Origin;

use super::Databases;
use super::dial::Opened;
use super::session::{Presence, Session};
use crate::listener::guard::ListenerGuard;
use crate::listener::pending::{FirstBytes, PendingConnection};
use crate::relay::Relay;
use crate::relay::end::End;
use crate::relay::lent::Lent;

/// How long a client has for each of its handshakes. PostgreSQL allows a login as long.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// The pauses between rounds of tries, while no server takes the connection.
const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));

/// A connection that is ready to be relayed.
struct Admitted {
    server: Opened,
    database: Database,
    /// What the client has yet to be sent.
    greeting: Vec<u8>,
}

/// Why a connection is not relayed.
enum Refusal {
    /// The client has hung up, or has had all that it came for.
    Done,
    Client(Error),
    /// No server has taken it, for this reason.
    NoServer(String),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) if is_hang_up(&error) => Self::Done,
            error => Self::Client(error),
        }
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Error::from(error).into()
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe
    )
}

/// One connection's way to a server.
struct Entrance<'a> {
    databases: &'a Arc<Databases>,
    connector: &'a RelayConnector,
    origin: Origin,
    /// Set while it is talking to a server, so that a pause waits for it.
    presence: Option<Presence>,
    /// The servers that it has tried in this round.
    tried: Vec<Address>,
    last_error: Option<String>,
    /// Since when it has been looking for a server, or since when after the latest pause.
    began_at: Option<Instant>,
    backoff: Backoff,
}

/// Takes a new connection to a server, or closes it.
pub(in crate::listener) async fn run(
    mut pending: PendingConnection,
    databases: &Arc<Databases>,
) -> Option<Relay<ListenerGuard>> {
    let shared = pending.shared().clone();
    let mut entrance = Entrance {
        databases,
        connector: &shared.connector,
        origin: pending.origin(),
        presence: None,
        tried: Vec::new(),
        last_error: None,
        began_at: None,
        backoff: RETRY,
    };
    let admitted = match databases.protocol {
        StreamProtocol::Postgres => entrance.admit_to_postgres(&mut pending.end).await,
        _ => entrance.admit_to_redis(&mut pending.end).await,
    };
    let client = pending.client();
    let ending = match admitted {
        Ok(Admitted { server: Opened { stream, mut link }, mut database, greeting }) => {
            database.take_unread(Peer::Server, &link.take_unread());
            let presence = entrance.presence.unwrap_or_else(|| Presence::new(databases));
            let session = Session::new(database, presence, stream.server().0);
            let server = End::from_tokio(link.socket).ok()?;
            let mut relay =
                pending.join(FirstBytes::Preamble(Bytes::new()), (server, greeting.into()), stream);
            relay.guard.database = Some(session.into());
            return Some(relay);
        }
        Err(Refusal::Done) => Ending::Closed(access::Peer::Client),
        Err(Refusal::Client(error)) => {
            warn!("closed the connection from {client}: {error}");
            Ending::Error(access::Peer::Client)
        }
        Err(Refusal::NoServer(cause)) => {
            warn!("closed the connection from {client}: {cause}");
            Ending::NoServer
        }
    };
    pending.close(ending);
    None
}

impl Entrance<'_> {
    async fn admit_to_redis(&mut self, client: &mut End) -> Result<Admitted, Refusal> {
        self.accept_tls(client, Bytes::new()).await?;
        match self.next_server().await {
            Ok(server) => Ok(Admitted {
                server,
                database: Database::redis(Instant::now()),
                greeting: Vec::new(),
            }),
            Err(cause) => {
                let error = format!("-ERR zklb: {}\r\n", cause.replace(['\r', '\n'], " "));
                tell(client, error.as_bytes()).await;
                Err(Refusal::NoServer(cause))
            }
        }
    }

    /// Does the handshake if the listener has a certificate. The client has sent `read` of it already.
    async fn accept_tls(&self, client: &mut End, read: Bytes) -> Result<(), Refusal> {
        let Some(settings) = &self.databases.settings.listen_tls else { return Ok(()) };
        let (reader, writer) = tokio::io::split(Lent::new(client)?);
        let socket = tokio::io::join(tokio::io::AsyncReadExt::chain(&read[..], reader), writer);
        let mut failure = None;
        let accepting = tls::accept(settings, alpn(self.databases.protocol), socket, |error| {
            failure = Some(error)
        });
        let secured = timeout(CLIENT_TIMEOUT, accepting)
            .await
            .ok()
            .flatten()
            .and_then(|it| it.into_parts().1);
        client.secure(secured.ok_or_else(|| failure.unwrap_or(io::ErrorKind::TimedOut.into()))?);
        Ok(())
    }

    /// Connects to a server that this round has not tried. It waits for one until the connect timeout, and through a
    /// pause.
    async fn next_server(&mut self) -> Result<Opened, String> {
        let mut roles = self.databases.roles.subscribe();
        loop {
            self.presence = None;
            if self.databases.pause.number().is_some() {
                self.databases.pause.opened().await;
                self.began_at = None;
            }
            self.presence = Some(Presence::new(self.databases));
            self.began_at.get_or_insert_with(Instant::now);
            match self.databases.open(self.connector, self.origin, &mut self.tried).await {
                Ok(Some(server)) => return Ok(server),
                Err(error) => self.last_error = Some(error.to_string()),
                Ok(None) => {
                    if std::mem::take(&mut self.tried).is_empty() {
                        self.last_error = Some(roles.borrow_and_update().explain_lack().into());
                    }
                    self.presence = None;
                    let _ = timeout(self.backoff.next_pause(), roles.changed()).await;
                }
            }
            if self.is_out_of_time() {
                return Err(self.last_error.take().unwrap_or_default());
            }
        }
    }

    fn is_out_of_time(&self) -> bool {
        self.began_at.is_some_and(|at| at.elapsed() >= self.connector.connect_timeout())
            && self.databases.pause.number().is_none()
    }
}

/// Sends a client its last bytes, if it takes them.
pub(super) async fn tell(client: &mut End, bytes: &[u8]) {
    if let Ok(socket) = Lent::new(client) {
        let _ = timeout(super::dial::SERVER_TIMEOUT, Link::new(socket).send(bytes)).await;
    }
    client.end_output();
    client.discard_input();
}
