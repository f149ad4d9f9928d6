//! Our TLS files, as `zookeeper_client` takes them.

use tokio::task::spawn_blocking;
use zklb_log::warn;
use zklb_tls::rustls::crypto::aws_lc_rs;
use zklb_tls::rustls::pki_types::ServerName;
use zklb_tls::{ClientTls, TlsError};
use zookeeper_client::{
    Client, Connector, Error, TlsCa, TlsCerts, TlsDynamicCerts, TlsIdentity, TlsOptions,
};

use crate::config::connect_string::ConnectString;

pub(crate) struct Certificates {
    files: ClientTls,
    /// What the client's own reconnects use.
    shared: Option<TlsDynamicCerts>,
    reported: Option<TlsError>,
}

impl Certificates {
    pub(crate) fn new(files: ClientTls) -> Self {
        // The client takes the process's default provider, and panics if two are built in and none is chosen.
        let _ = aws_lc_rs::default_provider().install_default();
        Self { files, shared: None, reported: None }
    }

    /// Opens a session over TLS.
    pub(crate) async fn connect(
        &mut self,
        connector: Connector,
        ensemble: &ConnectString,
    ) -> Result<Client, Error> {
        // The client would panic on one.
        if ensemble.nodes().iter().any(|node| ServerName::try_from(node.host().as_str()).is_err()) {
            return Err(Error::BadArguments(&"a host has a name that no certificate can have"));
        }
        let shared = self.shared.insert(TlsDynamicCerts::new(convert(&self.files)?));
        let connector = connector.with_tls(TlsOptions::new().with_certs(shared.clone()));
        connector.secure_connect(&ensemble.for_tls_client()).await
    }

    /// Reads the files again, or else keeps what they held.
    pub(crate) async fn renew(&mut self) {
        let files = self.files.clone();
        let fault = spawn_blocking(move || files.reload().err()).await.unwrap_or_default();
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.reported) {
            warn!("keeping the TLS files for ZooKeeper as they were: {fault}");
        }
        self.reported = fault;
        if let (Some(shared), Ok(certs)) = (&self.shared, convert(&self.files)) {
            shared.update(certs);
        }
    }
}

fn convert(files: &ClientTls) -> Result<TlsCerts, Error> {
    let texts = zklb_tls::pem_texts(files);
    let certs = TlsCerts::builder().with_ca(TlsCa::from_pem(&texts.ca)?);
    match &texts.identity {
        Some((certificate, key)) => certs.with_identity(TlsIdentity::from_pem(certificate, key)?),
        None => certs,
    }
    .build()
}
