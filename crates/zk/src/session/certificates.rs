//! Our TLS files, as `zookeeper_client` takes them.

use tokio::task::spawn_blocking;
use zklb_log::warn;
use zklb_net::tls::rustls::crypto::aws_lc_rs;
use zklb_net::tls::rustls::pki_types::ServerName;
use zklb_net::tls::{ClientTls, TlsError};
use zookeeper_client::{Client, Connector, Error, TlsCa, TlsCerts, TlsIdentity, TlsOptions};

use crate::session::nodes::for_tls_client;
use zklb_net::Address;

pub(crate) struct Certificates {
    files: ClientTls,
    reported: Option<TlsError>,
}

impl Certificates {
    pub(crate) fn new(files: ClientTls) -> Self {
        // The client can be given no provider. It installs the process's default itself if there is none, and
        // panics then if two are built in. One that the application has installed stays.
        let _ = aws_lc_rs::default_provider().install_default();
        Self { files, reported: None }
    }

    /// Opens a session over TLS.
    pub(crate) async fn connect(
        &self,
        connector: Connector,
        node: &Address,
    ) -> Result<Client, Error> {
        // The client would panic on one.
        if ServerName::try_from(node.host().as_str()).is_err() {
            return Err(Error::BadArguments(&"a host has a name that no certificate can have"));
        }
        let connector = connector.with_tls(TlsOptions::new().with_certs(convert(&self.files)?));
        connector.secure_connect(&for_tls_client(node)).await
    }

    /// Reads the files again, or else keeps what they held.
    pub(crate) async fn renew(&mut self) {
        let files = self.files.clone();
        let fault = spawn_blocking(move || files.reload().err()).await.unwrap_or_default();
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.reported) {
            warn!("keeping the TLS files for ZooKeeper as they were: {fault}");
        }
        self.reported = fault;
    }
}

fn convert(files: &ClientTls) -> Result<TlsCerts, Error> {
    let texts = zklb_net::tls::pem_texts(files);
    let certs = TlsCerts::builder().with_ca(TlsCa::from_pem(&texts.ca)?);
    match &texts.identity {
        Some((certificate, key)) => certs.with_identity(TlsIdentity::from_pem(certificate, key)?),
        None => certs,
    }
    .build()
}
