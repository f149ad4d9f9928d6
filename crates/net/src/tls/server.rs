//! The server's side of TLS.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io, mem};

use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;
use webpki::KeyUsage;

use super::error::TlsError;
use super::fault::explain;
use super::identity::IdentityFiles;
use super::pem::Warning;
use super::provider;
use super::revocation::{OpenPeers, Verifier};
use super::transport::Transport;
use super::trust::Trust;
use super::trust_settings::Peers;

/// A server's certificate, and the CAs of its clients. Clones share them, also after a reload.
#[derive(Clone)]
pub struct ServerTls(Arc<Shared>);

struct Shared {
    files: ServerTlsBuilder,
    loaded: RwLock<Loaded>,
    peers: OpenPeers,
}

#[derive(Clone)]
struct Loaded {
    config: Arc<ServerConfig>,
    verifier: Verifier,
    /// The CAs and the revocation lists.
    trust: String,
    warnings: Vec<Warning>,
}

/// The files of a [`ServerTls`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerTlsBuilder {
    identity: IdentityFiles,
    client_ca: Option<PathBuf>,
}

impl ServerTls {
    /// Starts from the server's certificate and its key, which may be in one file. The file `certificate` has the
    /// server's own first, and then any intermediates.
    pub fn builder(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> ServerTlsBuilder {
        let identity = IdentityFiles { certificate: certificate.into(), key: key.into() };
        ServerTlsBuilder { identity, client_ca: None }
    }

    /// Reads the files again, for the connections to come. Those that are open stay, unless their client's certificate
    /// is now revoked. If it fails, nothing has changed.
    pub fn reload(&self) -> Result<(), TlsError> {
        let loaded = self.0.files.read()?;
        let before = mem::replace(&mut *self.0.loaded.write(), loaded.clone());
        if loaded.warnings != before.warnings {
            loaded.warnings.iter().for_each(Warning::log);
        }
        self.0.peers.check(loaded.verifier, &loaded.trust);
        Ok(())
    }
}

/// Whether `tls` admits only clients with a certificate.
pub fn authenticates_clients(tls: &ServerTls) -> bool {
    tls.0.files.client_ca.is_some()
}

/// Does the server's side of the handshake, and offers `protocols` by ALPN.
///
/// After a failure it calls `failed` with the cause, and then waits for the client to hang up, because a reset could
/// destroy the alert before the client reads it. The caller bounds that wait.
pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    tls: &ServerTls,
    protocols: &[&str],
    socket: S,
    failed: impl FnOnce(io::Error),
) -> Option<Transport<S>> {
    let mut config = tls.0.loaded.read().config.clone();
    if !protocols.is_empty() {
        Arc::make_mut(&mut config).alpn_protocols =
            protocols.iter().map(|name| name.as_bytes().into()).collect();
    }
    let acceptor = TlsAcceptor::from(config);
    let (error, mut socket) = match acceptor.accept(socket).into_fallible().await {
        Ok(stream) => return Some(Transport::secure(stream, false, &tls.0.peers)),
        Err(failure) => failure,
    };
    failed(explain(error, false));
    socket.shutdown().await.ok()?;
    let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
    None
}

impl ServerTlsBuilder {
    /// Admits only clients whose certificate is from a CA in this file, and on no revocation list in it.
    pub fn client_ca(self, path: impl Into<PathBuf>) -> Self {
        Self { client_ca: Some(path.into()), ..self }
    }

    /// Reads the files.
    pub fn load(self) -> Result<ServerTls, TlsError> {
        let loaded = self.read()?;
        loaded.warnings.iter().for_each(Warning::log);
        let peers = OpenPeers::default();
        Ok(ServerTls(Arc::new(Shared { files: self, loaded: loaded.into(), peers })))
    }

    fn read(&self) -> Result<Loaded, TlsError> {
        let provider = provider::seeded()?;
        let mut warnings = Vec::new();
        let identity = self.identity.load(KeyUsage::server_auth(), &provider, &mut warnings)?;
        let (verifier, trust) = match &self.client_ca {
            Some(path) => {
                let trust = Trust::load(path, Peers::Clients, &mut warnings)?;
                (trust.of_clients(provider.clone())?, trust.text)
            }
            None => (WebPkiClientVerifier::no_client_auth(), String::new()),
        };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(TlsError::setup)?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(identity.resolver);
        // Resumption is turned off, because a resumed session skips the checks of expiry and revocation.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let verifier = Verifier::OfClients(verifier);
        Ok(Loaded { config: config.into(), verifier, trust, warnings })
    }
}

impl fmt::Debug for ServerTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServerTls").field(&self.0.files).finish()
    }
}
