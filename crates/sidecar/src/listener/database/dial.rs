//! Opening a connection to a server that has the right role.

use std::io;
use std::time::Duration;

use tokio::time::timeout;
use zklb_client::relay::{RelayConnector, StreamGuard};
use zklb_protocols::database::Error;
use zklb_registry::Address;
use zklb_wire::Origin;

use super::Databases;
use crate::database_link::{self, ServerLink};

/// How long a server has to take a connection, and then to take a session.
pub(super) const SERVER_TIMEOUT: Duration = Duration::from_secs(5);

/// A new connection, which counts on its server.
pub(crate) struct Opened {
    pub(super) stream: StreamGuard,
    pub(super) link: ServerLink,
}

impl Opened {
    pub(super) fn server(&self) -> &Address {
        self.stream.server().0
    }
}

impl Databases {
    /// Connects to the best server that has not been `tried`, and adds it to those. `Ok(None)` if none is left to try.
    pub(super) async fn open(
        &self,
        connector: &RelayConnector,
        origin: Origin,
        tried: &mut Vec<Address>,
    ) -> Result<Option<Opened>, Error> {
        if self.roles.borrow().usable.iter().all(|server| tried.contains(server)) {
            return Ok(None);
        }
        let connected = timeout(SERVER_TIMEOUT, connector.try_connect(origin, tried)).await;
        let (stream, transport) = match connected.map_err(io::Error::from)? {
            Ok(connected) => connected,
            Err(error) => {
                tried.extend(self.roles.borrow().usable.iter().cloned());
                return Err(Error::Unavailable(error.to_string()));
            }
        };
        let server = stream.server().0;
        tried.push(server.clone());
        // A server that has only just left the list is still dialled as a last resort.
        if self.roles.borrow().standing(server).is_evicted() {
            return Err(Error::Unavailable(format!("{server} is no longer the primary")));
        }
        let secured = database_link::open(
            transport.into_parts().0,
            server,
            self.protocol,
            self.settings.server_tls.as_ref(),
        );
        let link = in_time(secured).await?;
        Ok(Some(Opened { stream, link }))
    }

    /// Connects to `server`, whatever its role, for a moment that does not count as load.
    pub(super) async fn dial(&self, server: &Address) -> Result<ServerLink, Error> {
        let tls = self.settings.server_tls.as_ref();
        in_time(async {
            database_link::open(zklb_net::connect(server).await?, server, self.protocol, tls).await
        })
        .await
    }
}

/// Bounds a conversation with a server.
pub(super) async fn in_time<T>(
    conversation: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    timeout(SERVER_TIMEOUT, conversation).await.map_err(io::Error::from)?
}
