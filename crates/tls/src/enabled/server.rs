//! The side that accepts.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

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
use super::transport::Transport;
use super::trust::Trust;
use super::trust_settings::Peers;

/// A server's certificate, and the CAs of its clients. Clones share them, also after a reload.
#[derive(Clone)]
pub struct ServerTls(Arc<(ServerTlsBuilder, RwLock<Arc<ServerConfig>>)>);

/// The files of a [`ServerTls`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ServerTlsBuilder {
    identity: IdentityFiles,
    client_ca: Option<PathBuf>,
}

impl ServerTls {
    /// `certificate` has the server's own first, and then any intermediates. The two may be one file.
    pub fn builder(certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> ServerTlsBuilder {
        let identity = IdentityFiles { certificate: certificate.into(), key: key.into() };
        ServerTlsBuilder { identity, client_ca: None }
    }

    /// Reads the files again, for the connections to come. If it fails, nothing has changed.
    pub fn reload(&self) -> Result<(), TlsError> {
        let (files, current) = &*self.0;
        files.config().map(|config| *current.write() = config)
    }
}

/// Whether `tls` admits only clients with a certificate.
pub fn authenticates_clients(tls: &ServerTls) -> bool {
    tls.0.0.client_ca.is_some()
}

/// Shakes hands. After a failure, `failed` hears why, and the client gets until it hangs up to read the
/// alert, which a reset could destroy. The caller bounds the wait.
pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
    tls: &ServerTls,
    socket: S,
    failed: impl FnOnce(io::Error),
) -> Option<Transport<S>> {
    accept_offering(tls, &[], socket, failed).await
}

/// The same, with these `protocols` for a client to choose from by ALPN.
pub async fn accept_offering<S: AsyncRead + AsyncWrite + Unpin>(
    tls: &ServerTls,
    protocols: &[&str],
    socket: S,
    failed: impl FnOnce(io::Error),
) -> Option<Transport<S>> {
    let mut config = tls.0.1.read().clone();
    if !protocols.is_empty() {
        Arc::make_mut(&mut config).alpn_protocols =
            protocols.iter().map(|name| name.as_bytes().into()).collect();
    }
    let acceptor = TlsAcceptor::from(config);
    let (error, mut socket) = match acceptor.accept(socket).into_fallible().await {
        Ok(stream) => return Some(Transport::secure(stream, false)),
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
        let config = self.config()?;
        Ok(ServerTls(Arc::new((self, config.into()))))
    }

    fn config(&self) -> Result<Arc<ServerConfig>, TlsError> {
        let (provider, mut warnings) = (provider::seeded()?, Vec::new());
        let identity = self.identity.load(KeyUsage::server_auth(), &provider, &mut warnings)?;
        let verifier = match &self.client_ca {
            Some(path) => {
                Trust::load(path, Peers::Clients, &mut warnings)?.of_clients(provider.clone())?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(TlsError::setup)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(identity.resolver);
        // A session that is resumed skips the checks of expiry and revocation.
        (config.session_storage, config.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
        warnings.iter().for_each(Warning::log);
        Ok(config.into())
    }
}

impl fmt::Debug for ServerTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServerTls").field(&self.0.0).finish()
    }
}
