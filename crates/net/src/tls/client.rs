//! The client's side of TLS.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::RwLock;
use rustls::ClientConfig;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use webpki::KeyUsage;

use super::error::TlsError;
use super::fault::{explain, fault};
use super::identity::IdentityFiles;
use super::pem::Warning;
use super::provider;
use super::revocation::{OpenPeers, Verifier};
use super::transport::Transport;
use super::trust::Trust;
use super::trust_settings::Peers;

/// The CAs that a client trusts, and its own certificate. Clones share them, also after a reload.
#[derive(Clone)]
pub struct ClientTls(Arc<Shared>);

struct Shared {
    files: ClientTlsBuilder,
    loaded: RwLock<Loaded>,
    peers: OpenPeers,
}

/// The files of a [`ClientTls`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientTlsBuilder {
    ca: PathBuf,
    identity: Option<IdentityFiles>,
    server_name: Option<String>,
}

struct Loaded {
    config: Arc<ClientConfig>,
    verifier: Verifier,
    texts: Arc<PemTexts>,
    warnings: Vec<Warning>,
}

/// The parts of the files that are in use, as plain PEM, for a library that makes its own connections.
pub struct PemTexts {
    /// The CAs.
    pub ca: String,
    /// The certificate and the key.
    pub identity: Option<(String, String)>,
}

impl ClientTls {
    /// Takes only servers whose certificate is from a CA in the file `ca`, and on no revocation list in it.
    pub fn builder(ca: impl Into<PathBuf>) -> ClientTlsBuilder {
        ClientTlsBuilder { ca: ca.into(), identity: None, server_name: None }
    }

    /// Reads the files again, for the connections to come. Those that are open stay, unless their server's certificate
    /// is now revoked. If it fails, nothing has changed.
    pub fn reload(&self) -> Result<(), TlsError> {
        let Shared { files, loaded: current, peers } = &*self.0;
        let loaded = files.read()?;
        // Warnings are logged only when they change, because the files for ZooKeeper are read again at every attempt to
        // reconnect.
        if loaded.warnings != current.read().warnings {
            loaded.warnings.iter().for_each(Warning::log);
        }
        let verifier = loaded.verifier.clone();
        let texts = loaded.texts.clone();
        *current.write() = loaded;
        peers.check(verifier, &texts.ca);
        Ok(())
    }
}

/// Does the client's side of the handshake with `host`. Under TLS 1.3, a server's refusal of our certificate shows only
/// on the first read.
pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
    tls: &ClientTls,
    host: &str,
    socket: S,
) -> io::Result<Transport<S>> {
    let Shared { files, loaded, peers } = &*tls.0;
    let name = name(files.server_name.as_deref().unwrap_or(host));
    let name = name.map_err(|error| fault(error.to_string()))?;
    let connector = TlsConnector::from(loaded.read().config.clone());
    let stream = connector.connect(name, socket).await;
    let anonymous = files.identity.is_none();
    Ok(Transport::secure(stream.map_err(|error| explain(error, anonymous))?, anonymous, peers))
}

/// What the files of `tls` held when they were last read.
pub fn pem_texts(tls: &ClientTls) -> Arc<PemTexts> {
    tls.0.loaded.read().texts.clone()
}

impl ClientTlsBuilder {
    /// The certificate to show a server that asks, first in its file, and its key. The two may be one file.
    pub fn identity(self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        let identity = IdentityFiles { certificate: certificate.into(), key: key.into() };
        Self { identity: Some(identity), ..self }
    }

    /// The name that every server's certificate must have. The default is the host that each advertises.
    /// It does not apply to ZooKeeper.
    pub fn server_name(self, name: impl Into<String>) -> Self {
        Self { server_name: Some(name.into()), ..self }
    }

    /// Reads the files.
    pub fn load(self) -> Result<ClientTls, TlsError> {
        self.server_name.as_deref().map(name).transpose()?;
        let loaded = self.read()?;
        loaded.warnings.iter().for_each(Warning::log);
        let peers = OpenPeers::default();
        Ok(ClientTls(Arc::new(Shared { files: self, loaded: loaded.into(), peers })))
    }

    fn read(&self) -> Result<Loaded, TlsError> {
        let provider = provider::seeded()?;
        let mut warnings = Vec::new();
        let trust = Trust::load(&self.ca, Peers::Servers, &mut warnings)?;
        let load =
            |files: &IdentityFiles| files.load(KeyUsage::client_auth(), &provider, &mut warnings);
        let identity = self.identity.as_ref().map(load).transpose()?;
        let verifier = trust.of_servers(provider.clone())?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(TlsError::setup)?
            .with_webpki_verifier(verifier.clone());
        let mut config = match &identity {
            Some(identity) => builder.with_client_cert_resolver(identity.resolver.clone()),
            None => builder.with_no_client_auth(),
        };
        config.resumption = Resumption::disabled();
        let texts = PemTexts { ca: trust.text, identity: identity.map(|own| own.texts) };
        let verifier = Verifier::OfServers(verifier);
        Ok(Loaded { config: config.into(), verifier, texts: texts.into(), warnings })
    }
}

fn name(text: &str) -> Result<ServerName<'static>, TlsError> {
    ServerName::try_from(text.trim().to_owned()).map_err(|_| TlsError::ServerName(text.into()))
}

impl fmt::Debug for ClientTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ClientTls").field(&self.0.files).finish()
    }
}
