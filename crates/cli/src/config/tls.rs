//! The settings for TLS. An incomplete set of them is an error, and never means that TLS is off.
//!
//! The help hides the values of their variables, in case one holds a key in place of a file's name.

use std::path::{Path, PathBuf};

use zklb_client::ClientTls;
use zklb_server::{ServerTls, TlsError};

use super::error::ConfigError;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "TLS")]
pub(super) struct ServerTlsConfig {
    /// Accept only TLS, with the certificate chain in this PEM file; SIGHUP reloads it
    #[arg(long, env = "ZKLB_SERVER_TLS_CERT", value_name = "FILE", hide_env_values = true)]
    tls_cert: Option<PathBuf>,

    /// The private key [default: in the certificate's file]
    #[arg(long, env = "ZKLB_SERVER_TLS_KEY", value_name = "FILE", hide_env_values = true)]
    tls_key: Option<PathBuf>,

    /// Admit only clients with a certificate from these CAs
    #[arg(long, env = "ZKLB_SERVER_TLS_CA", value_name = "FILE", hide_env_values = true)]
    tls_ca: Option<PathBuf>,
}

impl ServerTlsConfig {
    pub(super) fn load(&self) -> Result<Option<ServerTls>, ConfigError> {
        let files = TlsFiles {
            prefix: "tls",
            ca: self.tls_ca.as_deref(),
            cert: self.tls_cert.as_deref(),
            key: self.tls_key.as_deref(),
        };
        files.load_for_server()
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "TLS")]
pub(super) struct ClientTlsConfig {
    /// Speak only TLS to servers, trusting the CAs in this PEM file; SIGHUP reloads it
    #[arg(long, env = "ZKLB_CLIENT_TLS_CA", value_name = "FILE", hide_env_values = true)]
    tls_ca: Option<PathBuf>,

    /// The certificate to show to servers
    #[arg(long, env = "ZKLB_CLIENT_TLS_CERT", value_name = "FILE", hide_env_values = true)]
    tls_cert: Option<PathBuf>,

    /// The private key [default: in the certificate's file]
    #[arg(long, env = "ZKLB_CLIENT_TLS_KEY", value_name = "FILE", hide_env_values = true)]
    tls_key: Option<PathBuf>,

    /// The name that every server's certificate must have [default: the advertised host]
    #[arg(long, env = "ZKLB_TLS_SERVER_NAME", value_name = "NAME")]
    tls_server_name: Option<String>,
}

impl ClientTlsConfig {
    pub(super) fn load(&self) -> Result<Option<ClientTls>, ConfigError> {
        let files = TlsFiles {
            prefix: "tls",
            ca: self.tls_ca.as_deref(),
            cert: self.tls_cert.as_deref(),
            key: self.tls_key.as_deref(),
        };
        files.load_for_client(self.tls_server_name.as_deref())
    }
}

/// The values of the settings `PREFIX-ca`, `PREFIX-cert` and `PREFIX-key`.
pub(super) struct TlsFiles<'a> {
    pub(super) prefix: &'static str,
    pub(super) ca: Option<&'a Path>,
    pub(super) cert: Option<&'a Path>,
    pub(super) key: Option<&'a Path>,
}

impl TlsFiles<'_> {
    pub(super) fn load_for_server(&self) -> Result<Option<ServerTls>, ConfigError> {
        let builder = match (self.identity()?, self.ca) {
            (None, None) => return Ok(None),
            (None, Some(_)) => return Err(self.needs("ca", "cert")),
            (Some((cert, key)), None) => ServerTls::builder(cert, key),
            (Some((cert, key)), Some(ca)) => ServerTls::builder(cert, key).client_ca(ca),
        };
        builder.load().map(Some).map_err(|error| self.unusable(&error))
    }

    pub(super) fn load_for_client(
        &self,
        server_name: Option<&str>,
    ) -> Result<Option<ClientTls>, ConfigError> {
        let identity = self.identity()?;
        let Some(ca) = self.ca else {
            let stray = identity.map(|_| "cert").or(server_name.map(|_| "server-name"));
            return stray.map_or(Ok(None), |setting| Err(self.needs(setting, "ca")));
        };
        let mut builder = ClientTls::builder(ca);
        if let Some((cert, key)) = identity {
            builder = builder.identity(cert, key);
        }
        if let Some(name) = server_name {
            builder = builder.server_name(name);
        }
        builder.load().map(Some).map_err(|error| self.unusable(&error))
    }

    /// The files of the certificate and of its key, which may be the same.
    fn identity(&self) -> Result<Option<(&Path, &Path)>, ConfigError> {
        match (self.cert, self.key) {
            (None, Some(_)) => Err(self.needs("key", "cert")),
            (cert, key) => Ok(cert.map(|cert| (cert, key.unwrap_or(cert)))),
        }
    }

    fn needs(&self, given: &str, missing: &str) -> ConfigError {
        let given = format!("{}-{given}", self.prefix);
        let problem = format!("--{given} (or its variable) needs --{}-{missing}", self.prefix);
        ConfigError::usage(&given, problem)
    }

    /// Attributes `error` to the setting whose value it is about.
    fn unusable(&self, error: &TlsError) -> ConfigError {
        let is_at_fault = |file: Option<&Path>| match error {
            TlsError::File { path, .. } => file == Some(path.as_path()),
            _ => file.is_some_and(|file| !file.exists()),
        };
        let suffix = match error {
            TlsError::ServerName(_) => "server-name",
            _ if is_at_fault(self.cert) => "cert",
            _ if is_at_fault(self.key) => "key",
            _ => "ca",
        };
        ConfigError::unusable(&format!("{}-{suffix}", self.prefix), "").because(error)
    }
}
