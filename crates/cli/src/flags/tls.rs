//! The flags for TLS between clients and servers. Half of a setting is an error, and never means plain.
//!
//! Help shows none of their variables' values, in case one holds a key in place of its file's name.

use std::path::PathBuf;

use anyhow::anyhow;
use zklb_client::ClientTls;
use zklb_server::ServerTls;

use crate::process::launch::BAD_COMMAND_LINE;

type Identity<'a> = Option<(&'a PathBuf, &'a PathBuf)>;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "TLS (SIGHUP reads the files again)", about = None, long_about = None)]
pub(crate) struct ServerTlsFlags {
    /// Take only TLS, with the certificate and any intermediates in this PEM file
    #[arg(long, env = "ZKLB_SERVER_TLS_CERT", value_name = "FILE", hide_env_values = true)]
    tls_cert: Option<PathBuf>,

    /// Its private key [default: in the certificate's file]
    #[arg(long, env = "ZKLB_SERVER_TLS_KEY", value_name = "FILE", hide_env_values = true)]
    tls_key: Option<PathBuf>,

    /// Admit only clients with a certificate from a CA in this file
    #[arg(long, env = "ZKLB_SERVER_TLS_CA", value_name = "FILE", hide_env_values = true)]
    tls_ca: Option<PathBuf>,
}

impl ServerTlsFlags {
    pub(crate) const NAMES: &[&str] = &["tls-cert", "tls-key", "tls-ca"];

    pub(crate) fn load(&self) -> anyhow::Result<Option<ServerTls>> {
        let files = match (pair("tls", &self.tls_cert, &self.tls_key)?, &self.tls_ca) {
            (None, None) => return Ok(None),
            (None, Some(_)) => return Err(needs("tls-ca", "tls-cert")),
            (Some((cert, key)), None) => ServerTls::builder(cert, key),
            (Some((cert, key)), Some(ca)) => ServerTls::builder(cert, key).client_ca(ca),
        };
        Ok(Some(files.load()?))
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "TLS (SIGHUP reads the files again)", about = None, long_about = None)]
pub(crate) struct ClientTlsFlags {
    /// Speak only TLS to servers, and trust the CAs in this PEM file
    #[arg(long, env = "ZKLB_CLIENT_TLS_CA", value_name = "FILE", hide_env_values = true)]
    tls_ca: Option<PathBuf>,

    /// The certificate to show a server that asks for one
    #[arg(long, env = "ZKLB_CLIENT_TLS_CERT", value_name = "FILE", hide_env_values = true)]
    tls_cert: Option<PathBuf>,

    /// Its private key [default: in the certificate's file]
    #[arg(long, env = "ZKLB_CLIENT_TLS_KEY", value_name = "FILE", hide_env_values = true)]
    tls_key: Option<PathBuf>,

    /// The name that every server's certificate must have [default: the host that each advertises]
    #[arg(long, env = "ZKLB_TLS_SERVER_NAME", value_name = "NAME")]
    tls_server_name: Option<String>,
}

impl ClientTlsFlags {
    pub(crate) fn load(&self) -> anyhow::Result<Option<ClientTls>> {
        let identity = pair("tls", &self.tls_cert, &self.tls_key)?;
        for_client("tls", &self.tls_ca, identity, self.tls_server_name.as_deref())
    }
}

/// The files of a certificate and its key, from the flags that begin with `prefix`.
pub(crate) fn pair<'a>(
    prefix: &str,
    cert: &'a Option<PathBuf>,
    key: &'a Option<PathBuf>,
) -> anyhow::Result<Identity<'a>> {
    match (cert, key) {
        (None, Some(_)) => Err(needs(&format!("{prefix}-key"), &format!("{prefix}-cert"))),
        _ => Ok(cert.as_ref().map(|cert| (cert, key.as_ref().unwrap_or(cert)))),
    }
}

pub(crate) fn for_client(
    prefix: &str,
    ca: &Option<PathBuf>,
    identity: Identity<'_>,
    server_name: Option<&str>,
) -> anyhow::Result<Option<ClientTls>> {
    let Some(ca) = ca else {
        let stray = identity.map(|_| "cert").or(server_name.map(|_| "server-name"));
        return stray.map_or(Ok(None), |flag| {
            Err(needs(&format!("{prefix}-{flag}"), &format!("{prefix}-ca")))
        });
    };
    let mut files = ClientTls::builder(ca);
    if let Some((cert, key)) = identity {
        files = files.identity(cert, key);
    }
    if let Some(name) = server_name {
        files = files.server_name(name);
    }
    Ok(Some(files.load()?))
}

fn needs(given: &str, missing: &str) -> anyhow::Error {
    anyhow!("--{given} (or its variable) needs --{missing}").context(BAD_COMMAND_LINE)
}
