//! The entry point: opening sessions.

use std::sync::Arc;

use bytes::Bytes;
use zklb_balance::{BreakerMode, BreakerState};
use zklb_net::sys::unique_id;
use zklb_registry::Address;
use zklb_wire::{Feature, SessionId};

use crate::builder::{Builder, Servers};
use crate::credentials::CredentialSource;
use crate::discovery::filter::Mode;
use crate::error::ConnectError;
use crate::key::Key;
use crate::monitor::Monitor;
use crate::placement::Placer;
use crate::placement::identity::SessionIdentity;
use crate::placement::search::Purpose;
use crate::session::events::Events;
use crate::session::{RetryBudget, Session};

/// Opens sessions. Its clones and sessions share one ZooKeeper session, one view of the servers, the
/// breakers, the retry budget and the bulkhead.
#[derive(Clone)]
pub struct Client {
    placer: Arc<Placer>,
    budget: RetryBudget,
    key: Key,
    credentials: Option<CredentialSource>,
}

impl Builder {
    /// Makes the client, which starts following ZooKeeper in the background. Needs a tokio runtime.
    pub fn build(self) -> Client {
        let sees_requests = true;
        self.warn_of_idle_settings(sees_requests);
        Client {
            key: Key::none(&self.settings.policy),
            placer: Placer::start(self, Mode::Sessions),
            budget: RetryBudget::default(),
            credentials: None,
        }
    }
}

impl Client {
    /// A client with the default settings. Needs a tokio runtime.
    pub fn new(servers: impl Into<Servers>) -> Self {
        Self::builder(servers).build()
    }

    /// A builder that starts from the default settings.
    pub fn builder(servers: impl Into<Servers>) -> Builder {
        Builder::new(servers.into())
    }

    /// A clone whose sessions have `key`. If the servers own keys, such a session goes to the key's owner and follows it.
    /// Otherwise the key is for [`Policy::Hash`](crate::Policy::Hash) or a custom policy, in place of the session's id.
    ///
    /// If the key would decide nothing, [`connect`](Self::connect) fails with
    /// [`KeyWithoutHashing`](ConnectError::KeyWithoutHashing).
    ///
    /// ```
    /// # async fn example(client: zklb_client::Client) -> Result<(), zklb_client::ConnectError> {
    /// let session = client.with_key("room-7").connect().await?;
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn with_key(&self, key: impl AsRef<[u8]>) -> Self {
        Self { key: self.key.binding(key.as_ref()), ..self.clone() }
    }

    /// Like [`Self::with_key`], but it is no error if the policy ignores keys. Use it for a key that only matters if
    /// an operator turns hashing on.
    #[must_use]
    pub fn with_key_hint(&self, key: impl AsRef<[u8]>) -> Self {
        Self { key: self.key.optional(key.as_ref()), ..self.clone() }
    }

    /// A clone whose sessions present credentials of up to 16 KiB, such as a token. They go to another machine only
    /// under TLS: without it the session is [denied](ConnectError::Denied), and they are not sent.
    ///
    /// `current` is called for each server that the session connects to, so have it return a fresh token, and not
    /// block. A server that denies the credentials ends the session, also in a move or a failover.
    ///
    /// ```
    /// # async fn example(client: zklb_client::Client, token: String) -> Result<(), zklb_client::ConnectError> {
    /// let session = client.with_credentials(move || token.clone()).connect().await?;
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn with_credentials<C: Into<Bytes>>(
        &self,
        current: impl Fn() -> C + Send + Sync + 'static,
    ) -> Self {
        Self { credentials: Some(CredentialSource::new(current, false)), ..self.clone() }
    }

    /// Like [`Self::with_credentials`], but they also go to another machine without TLS, where anyone on the way can
    /// read them.
    #[must_use]
    pub fn with_cleartext_credentials<C: Into<Bytes>>(
        &self,
        current: impl Fn() -> C + Send + Sync + 'static,
    ) -> Self {
        Self { credentials: Some(CredentialSource::new(current, true)), ..self.clone() }
    }

    /// Opens a session on the server that the policy picks. The server's pushes are discarded.
    ///
    /// While no server takes it, this keeps trying until the connect timeout. A denial ends it at once.
    pub async fn connect(&self) -> Result<Session, ConnectError> {
        self.connect_with_events().await.map(|(session, _)| session)
    }

    /// Like [`Self::connect`], with the session's pushes, moves and failovers as a stream.
    ///
    /// ```
    /// # use zklb_client::Event;
    /// # async fn example(client: zklb_client::Client) -> Result<(), zklb_client::ConnectError> {
    /// let (_session, mut events) = client.connect_with_events().await?;
    /// while let Some(event) = events.recv().await {
    ///     if let Event::Push(news) = event {
    ///         println!("{news:?}");
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn connect_with_events(&self) -> Result<(Session, Events), ConnectError> {
        let id = SessionId::from_bytes(unique_id().into_bytes());
        let key = self.key.value.clone().unwrap_or_else(|| id.to_bytes().into());
        let mut identity = SessionIdentity {
            id,
            state: Bytes::new(),
            credentials: self.credentials.clone(),
            key: self.key.wanted(),
            needs_owner: false,
        };
        let placed =
            self.placer.place_in_time(Purpose::Session(identity.clone()), key.clone()).await?;
        identity.needs_owner = placed.capabilities.has(Feature::Keyed);
        if !identity.needs_owner {
            self.key.check(&self.placer)?;
        }
        Ok(Session::start(identity, key, placed, self.placer.clone(), self.budget.clone()))
    }

    /// Why the latest attempt to find a server failed, unless one has succeeded since. It tells why a
    /// [`connect`](Self::connect) or a failover is still waiting.
    pub fn last_connect_error(&self) -> Option<ConnectError> {
        self.placer.last_error()
    }

    /// The known servers in order of address, each with the number of this client's sessions on it.
    pub fn sessions_by_server(&self) -> Vec<(Address, u32)> {
        self.placer.discovery().sessions_by_server()
    }

    /// The known servers in order of address, each with the state of this client's breaker for it.
    pub fn breakers(&self) -> Vec<(Address, BreakerState)> {
        self.placer.discovery().breakers()
    }

    /// Sets the mode of the breaker for one server. A live setting overrules it.
    pub fn force_breaker(&self, server: &Address, mode: BreakerMode) {
        self.placer.discovery().force_breaker(server, mode);
    }

    /// The client's metrics and readiness. It counts and times nothing until this is first called.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.placer.clone())
    }

    /// Ends the ZooKeeper session, or this client's part in a shared one, and saves any cache file. Call it before the
    /// process exits. Open sessions go on, and fail over among the servers that are known now.
    pub async fn close(&self) {
        self.placer.discovery().source().close().await;
    }
}

impl std::fmt::Debug for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Client").finish_non_exhaustive()
    }
}
