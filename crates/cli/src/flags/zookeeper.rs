//! The flags that say which ensemble, as whom, and which service on it.

use std::env::{self, VarError};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::ValueEnum;
use clap::builder::BoolishValueParser;
use zklb_client::ClientTls;
use zklb_lock::{Config, Credentials, Grants};
use zklb_log::warn;
use zklb_registry::settings;
use zklb_registry::{NodePath, ParseError, Service};

use crate::flags::tls::{for_client, pair};
use crate::flags::{SettingFlag, parser};
use crate::process::launch::BAD_COMMAND_LINE;

/// It has no flag, because any user of the machine can read a command line.
pub(crate) const PASSWORD: &str = "ZKLB_ZK_PASSWORD";
const MAX_PASSWORD: usize = 4096;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "ZooKeeper", about = None, long_about = None)]
pub(crate) struct ZooKeeperFlags {
    /// The ensemble: host:port,host:port with an optional /chroot
    #[arg(
        long,
        env = "ZKLB_ZK",
        value_name = "HOSTS",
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

    /// Send a digest password to a remote ZooKeeper without TLS, though anyone on the way can read it
    #[arg(long, env = "ZKLB_ZK_ALLOW_CLEARTEXT_PASSWORD", value_parser = BoolishValueParser::new())]
    zk_allow_cleartext_password: bool,

    /// What others may do with our znodes, such as sasl:ops:cdrwa, or none [default: world:anyone:r; with no user, everything]
    #[arg(long, env = "ZKLB_ZK_ACL", value_name = "ACL", hide_env_values = true)]
    zk_acl: Option<String>,

    /// Speak TLS to the ensemble, and trust the CAs in this PEM file
    #[arg(long, env = "ZKLB_ZK_TLS_CA", value_name = "FILE", hide_env_values = true)]
    zk_tls_ca: Option<PathBuf>,

    /// The certificate to show the ensemble
    #[arg(long, env = "ZKLB_ZK_TLS_CERT", value_name = "FILE", hide_env_values = true)]
    zk_tls_cert: Option<PathBuf>,

    /// Its private key [default: in the certificate's file]
    #[arg(long, env = "ZKLB_ZK_TLS_KEY", value_name = "FILE", hide_env_values = true)]
    zk_tls_key: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scheme {
    Digest,
    #[value(alias = "digest-md5")]
    Sasl,
}

impl ZooKeeperFlags {
    pub(crate) fn config(&self) -> anyhow::Result<Config> {
        let grants =
            self.zk_acl.as_deref().map(|acl| parse::<Grants>("--zk-acl", acl)).transpose()?;
        let config = Config::new(parse("--zk", &self.zk)?).session_timeout(self.session_timeout);
        let config = config.credentials(self.credentials()?).grants(grants).tls(self.tls()?);
        let config = config.allow_cleartext_password(self.zk_allow_cleartext_password);
        if config.exposes_password() {
            let error = anyhow!(
                "the password of --zk-user would cross the network in the clear; add --zk-tls-ca or --zk-auth sasl, \
                 or accept that with --zk-allow-cleartext-password"
            );
            return Err(error.context(BAD_COMMAND_LINE));
        }
        Ok(config)
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.zk_tls_ca.is_some()
    }

    pub(crate) fn has_user(&self) -> bool {
        self.zk_user.is_some()
    }

    fn credentials(&self) -> anyhow::Result<Option<Credentials>> {
        // clap's own error would quote the value, and ZooKeeper's shell has the password follow the scheme.
        let scheme = Scheme::from_str(self.zk_auth.trim(), true)
            .map_err(|_| anyhow!("--zk-auth is either digest or sasl").context(BAD_COMMAND_LINE))?;
        if scheme == Scheme::Sasl && self.zk_user.is_none() {
            warn!("--zk-auth has no effect without --zk-user");
        }
        let password = match (&self.zk_password_file, env::var(PASSWORD)) {
            (Some(path), _) => Some(read_password(path)?),
            (None, Err(VarError::NotUnicode(_))) => bail!("{PASSWORD} is not UTF-8 text"),
            (None, found) => found.ok().filter(|password| !password.is_empty()),
        };
        let missing = |what: String| Err(anyhow!(what).context(BAD_COMMAND_LINE));
        let (user, password) = match (&self.zk_user, &password) {
            // A file, or a variable that is filled from one, ends as its editor ends it.
            (Some(user), Some(saved)) => {
                (user, saved.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']))
            }
            (None, None) => return Ok(None),
            (None, Some(_)) => {
                return missing("there is a password for ZooKeeper, but no --zk-user".into());
            }
            (Some(_), None) => {
                return missing(format!(
                    "--zk-user needs a password, in {PASSWORD} or --zk-password-file"
                ));
            }
        };
        ensure!(
            !password.contains(['\n', '\0']),
            "the password for ZooKeeper must be one line of UTF-8 text"
        );
        let credentials = match scheme {
            Scheme::Digest => Credentials::digest(user, password),
            Scheme::Sasl => Credentials::sasl(user, password),
        };
        credentials.map(Some).context("cannot use --zk-user")
    }

    fn tls(&self) -> anyhow::Result<Option<ClientTls>> {
        let identity = pair("zk-tls", &self.zk_tls_cert, &self.zk_tls_key)?;
        for_client("zk-tls", &self.zk_tls_ca, identity, None)
    }
}

/// For a value that may hold a secret, because clap's errors would quote all of it.
fn parse<T: FromStr<Err = ParseError>>(flag: &str, text: &str) -> anyhow::Result<T> {
    text.parse().map_err(|error| anyhow!("in {flag}, {error}").context(BAD_COMMAND_LINE))
}

fn read_password(path: &Path) -> anyhow::Result<String> {
    let mut saved = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(MAX_PASSWORD as u64 + 1).read_to_end(&mut saved));
    // Without the name, in case the password was given in its place.
    ensure!(
        read.context("cannot read --zk-password-file")? <= MAX_PASSWORD,
        "--zk-password-file is over 4 KiB"
    );
    String::from_utf8(saved).ok().context("--zk-password-file is not UTF-8 text; save it as that")
}

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ServiceFlags {
    #[command(flatten)]
    pub(crate) zookeeper: ZooKeeperFlags,

    /// The service's name
    #[arg(long, env = "ZKLB_SERVICE", value_name = "NAME", default_value = "work", value_parser = name)]
    service: String,

    /// The folder that holds all services
    #[arg(long, env = "ZKLB_REGISTRY_PATH", value_name = "PATH", default_value = "/services")]
    registry_path: NodePath,
}

impl ServiceFlags {
    pub(crate) fn service(&self) -> anyhow::Result<Service> {
        Ok(Service::on(self.zookeeper.config()?, &self.service)?
            .registry_path(self.registry_path.clone()))
    }
}

fn name(text: &str) -> anyhow::Result<String> {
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
