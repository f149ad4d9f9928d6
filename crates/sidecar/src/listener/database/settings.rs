//! The settings that only a listener for a database has.

use std::path::PathBuf;

use zklb_net::tls::{ClientTls, ServerTls};

/// Which of a database's servers a listener uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DatabaseRole {
    /// The one primary.
    #[default]
    Primary,
    /// The replicas that do not lag, or the primary while there are none.
    Replica,
    /// The primary and the replicas that do not lag.
    Any,
}

/// The settings of a [`Listener`](crate::Listener) whose protocol is that of PostgreSQL or Redis.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DatabaseSettings {
    pub(in crate::listener) role: DatabaseRole,
    pub(super) listen_tls: Option<ServerTls>,
    pub(super) server_tls: Option<ClientTls>,
    pub(super) passfile: Option<PathBuf>,
}

impl DatabaseSettings {
    /// Which servers it uses. The default is the primary.
    pub fn role(self, role: DatabaseRole) -> Self {
        Self { role, ..self }
    }

    /// Takes only clients with TLS, which ends at the listener.
    pub fn listen_tls(self, tls: impl Into<Option<ServerTls>>) -> Self {
        Self { listen_tls: tls.into(), ..self }
    }

    /// Speaks only TLS to the servers.
    pub fn server_tls(self, tls: impl Into<Option<ClientTls>>) -> Self {
        Self { server_tls: tls.into(), ..self }
    }

    /// A file in the format of `.pgpass`, with which PostgreSQL sessions move without their clients' being asked for
    /// their passwords. A line applies if its host is `*` or the service's name. A client must still log in by itself.
    pub fn passfile(self, path: impl Into<Option<PathBuf>>) -> Self {
        Self { passfile: path.into(), ..self }
    }

    /// Fails if its file of passwords cannot be read, or has no line for `service`.
    pub(crate) async fn validate(&self, service: &str) -> std::io::Result<()> {
        let Some(path) = &self.passfile else { return Ok(()) };
        match super::passfile::lines(&crate::secret_file::read(path).await?, service).next() {
            Some(_) => Ok(()),
            None => Err(std::io::Error::other(format!(
                "it has no line of the form *:*:DATABASE:USER:PASSWORD, or with {service} for the first *"
            ))),
        }
    }
}
