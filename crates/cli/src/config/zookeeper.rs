//! The settings that say which ZooKeeper ensemble to use, how to sign in, and which service on it is meant.

use std::env::{self, VarError};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::bail;
use clap::ValueEnum;
use clap::builder::BoolishValueParser;
use zklb_lock::{Config, Credentials, Grants};
use zklb_log::warn;
use zklb_registry::settings;
use zklb_registry::{NodePath, ParseError, Service};

use super::error::ConfigError;
use super::tls::TlsFiles;
use super::values::{SettingFlag, parser};
use crate::config::secret::read_secret;

/// The password has a variable but no flag, because any user of the machine can read a command line.
pub(crate) const PASSWORD: &str = "ZKLB_ZK_PASSWORD";
const MAX_PASSWORD: usize = 4096;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "ZooKeeper")]
pub(crate) struct ZooKeeperConfig {
    /// The ensemble, with optional ports and a final /chroot
    #[arg(
        long,
        env = "ZKLB_ZK",
        value_name = "HOST,...",
        default_value = "127.0.0.1:2181",
        hide_env_values = true
    )]
    zk: String,

    /// How long ZooKeeper keeps the nodes of a dead process
    #[arg(setting = &settings::SESSION_TIMEOUT, value_parser = parser(&settings::SESSION_TIMEOUT))]
    session_timeout: Duration,

    /// Sign in as this user, with the password in ZKLB_ZK_PASSWORD or --zk-password-file
    #[arg(long, env = "ZKLB_ZK_USER", value_name = "NAME", hide_env_values = true)]
    zk_user: Option<String>,

    /// A file that holds the password
    #[arg(long, env = "ZKLB_ZK_PASSWORD_FILE", value_name = "FILE", hide_env_values = true)]
    zk_password_file: Option<PathBuf>,

    /// How to sign in: digest, or sasl for DIGEST-MD5
    #[arg(
        long,
        env = "ZKLB_ZK_AUTH",
        value_name = "SCHEME",
        default_value = "digest",
        hide_env_values = true
    )]
    zk_auth: String,

    /// Allow a digest password to cross the network without TLS
    #[arg(long, env = "ZKLB_ZK_ALLOW_CLEARTEXT_PASSWORD", value_parser = BoolishValueParser::new())]
    zk_allow_cleartext_password: bool,

    /// What others may do with our znodes, such as sasl:ops:cdrwa, or none [default: read; with no user, everything]
    #[arg(long, env = "ZKLB_ZK_ACL", value_name = "ACL,...", hide_env_values = true)]
    zk_acl: Option<String>,

    /// Speak TLS to the ensemble, trusting the CAs in this PEM file
    #[arg(long, env = "ZKLB_ZK_TLS_CA", value_name = "FILE", hide_env_values = true)]
    zk_tls_ca: Option<PathBuf>,

    /// The certificate to show to the ensemble
    #[arg(long, env = "ZKLB_ZK_TLS_CERT", value_name = "FILE", hide_env_values = true)]
    zk_tls_cert: Option<PathBuf>,

    /// The private key [default: in the certificate's file]
    #[arg(long, env = "ZKLB_ZK_TLS_KEY", value_name = "FILE", hide_env_values = true)]
    zk_tls_key: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scheme {
    Digest,
    #[value(alias = "digest-md5")]
    Sasl,
}

impl ZooKeeperConfig {
    /// Reads any password and TLS files.
    pub(crate) fn load(&self) -> Result<Config, ConfigError> {
        let grants = self.zk_acl.as_deref().map(|acl| parse_privately::<Grants>("zk-acl", acl));
        let tls = TlsFiles {
            prefix: "zk-tls",
            ca: self.zk_tls_ca.as_deref(),
            cert: self.zk_tls_cert.as_deref(),
            key: self.zk_tls_key.as_deref(),
        };
        let config = Config::new(parse_privately("zk", &self.zk)?)
            .session_timeout(self.session_timeout)
            .grants(grants.transpose()?)
            .credentials(self.credentials()?)
            .tls(tls.load_for_client(None)?)
            .allow_cleartext_password(self.zk_allow_cleartext_password);
        if config.exposes_password() {
            return Err(ConfigError::usage(
                "zk-user",
                "the password of --zk-user would cross the network in the clear; add --zk-tls-ca or --zk-auth sasl, \
                 or accept that with --zk-allow-cleartext-password",
            ));
        }
        Ok(config)
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.zk_tls_ca.is_some()
    }

    pub(crate) fn has_user(&self) -> bool {
        self.zk_user.is_some()
    }

    fn credentials(&self) -> Result<Option<Credentials>, ConfigError> {
        // clap's error would quote the value, in which users of ZooKeeper's shell may have put the password too.
        let scheme = Scheme::from_str(self.zk_auth.trim(), true)
            .map_err(|_| ConfigError::usage("zk-auth", "--zk-auth is either digest or sasl"))?;
        if scheme == Scheme::Sasl && self.zk_user.is_none() {
            warn!("--zk-auth has no effect without --zk-user");
        }
        let (user, password) = match (&self.zk_user, self.password()?) {
            (Some(user), Some(password)) => (user, password),
            (None, None) => return Ok(None),
            (None, Some(_)) => {
                let problem = "there is a password for ZooKeeper, but no --zk-user";
                return Err(ConfigError::usage("zk-password-file", problem));
            }
            (Some(_), None) => {
                let problem =
                    format!("--zk-user needs a password, in {PASSWORD} or --zk-password-file");
                return Err(ConfigError::usage("zk-user", problem));
            }
        };
        // An editor may have added a byte order mark or a line ending, also to a file that fills the variable.
        let password = password.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        if password.contains(['\n', '\0']) {
            let problem = "the password for ZooKeeper must be one line of UTF-8 text";
            return Err(ConfigError::unusable("zk-password-file", problem));
        }
        let credentials = match scheme {
            Scheme::Digest => Credentials::digest(user, password),
            Scheme::Sasl => Credentials::sasl(user, password),
        };
        let unusable = ConfigError::unusable("zk-user", "cannot use --zk-user: ");
        credentials.map(Some).map_err(|cause| unusable.because(cause))
    }

    fn password(&self) -> Result<Option<String>, ConfigError> {
        match (&self.zk_password_file, env::var(PASSWORD)) {
            (Some(path), _) => read_secret("zk-password-file", path, MAX_PASSWORD).map(Some),
            (None, Err(VarError::NotUnicode(_))) => {
                Err(ConfigError::unusable("zk-user", format!("{PASSWORD} is not UTF-8 text")))
            }
            (None, variable) => Ok(variable.ok().filter(|password| !password.is_empty())),
        }
    }
}

/// Parses a value in which a secret may have been typed. clap's error would quote all of it.
fn parse_privately<T: FromStr<Err = ParseError>>(
    setting: &str,
    text: &str,
) -> Result<T, ConfigError> {
    text.parse()
        .map_err(|cause| ConfigError::usage(setting, format!("in --{setting}, ")).because(cause))
}

#[derive(Debug, clap::Args)]
pub(crate) struct ServiceConfig {
    #[command(flatten)]
    pub(crate) zookeeper: ZooKeeperConfig,

    /// The service's name
    #[arg(long, env = "ZKLB_SERVICE", value_name = "NAME", default_value = "work", value_parser = service_name)]
    service: String,

    /// The znode that holds all services
    #[arg(long, env = "ZKLB_REGISTRY_PATH", value_name = "PATH", default_value = "/services")]
    registry_path: NodePath,
}

impl ServiceConfig {
    /// Reads any password and TLS files.
    pub(crate) fn load(&self) -> Result<Service, ConfigError> {
        let service = Service::on(self.zookeeper.load()?, &self.service)
            .map_err(|cause| ConfigError::unusable("service", "").because(cause))?;
        Ok(service.registry_path(self.registry_path.clone()))
    }
}

fn service_name(text: &str) -> anyhow::Result<String> {
    if let Some((folder, name)) = text.trim().trim_end_matches('/').rsplit_once('/') {
        let folder = folder.parse::<NodePath>()?;
        bail!(
            "a path cannot be the name; write --registry-path {:?} --service {name:?}",
            folder.as_str()
        );
    }
    NodePath::default().child(text.trim())?;
    Ok(text.into())
}
