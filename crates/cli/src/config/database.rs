//! The settings that a listener and an observer have only for PostgreSQL or Redis.
//!
//! One that comes from a variable or from the top of the agent's file is ignored by a role with another protocol.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Arg;
use zklb_client::ClientTls;
use zklb_protocols::is_database;
use zklb_server::{ServerTls, StreamProtocol};
use zklb_sidecar::agent::ReloadTls;
use zklb_sidecar::{DatabaseCheck, DatabaseRole, DatabaseSettings};

use super::error::ConfigError;
use super::role::flags_of;
use super::sources::Sources;
use super::tls::TlsFiles;
use super::values::time;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Databases")]
pub(super) struct ListenerDatabase {
    /// Which servers to use; replica falls back on the primary
    #[arg(long, env = "ZKLB_ROLE", default_value = "primary", ignore_case = true)]
    role: RoleName,

    /// A file like .pgpass, with which sessions move although their clients are not asked for their passwords
    #[arg(long, env = "ZKLB_PASSFILE", value_name = "FILE", hide_env_values = true)]
    passfile: Option<PathBuf>,

    /// Accept only TLS from clients, with the certificate chain in this PEM file; SIGHUP reloads it
    #[arg(long, env = "ZKLB_LISTEN_TLS_CERT", value_name = "FILE", hide_env_values = true)]
    listen_tls_cert: Option<PathBuf>,

    /// The private key [default: in the certificate's file]
    #[arg(long, env = "ZKLB_LISTEN_TLS_KEY", value_name = "FILE", hide_env_values = true)]
    listen_tls_key: Option<PathBuf>,

    /// Admit only clients with a certificate from these CAs
    #[arg(long, env = "ZKLB_LISTEN_TLS_CA", value_name = "FILE", hide_env_values = true)]
    listen_tls_ca: Option<PathBuf>,

    #[command(flatten)]
    tls: DatabaseTls,
}

/// The values of `--role`.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum RoleName {
    #[value(alias = "master")]
    Primary,
    #[value(alias = "standby")]
    Replica,
    Any,
}

impl ListenerDatabase {
    pub(super) fn check(
        protocol: Option<StreamProtocol>,
        sources: &Sources,
    ) -> Result<(), ConfigError> {
        refuse_without_database::<Self>(protocol, sources)?;
        sources.refuse_if(
            protocol == Some(StreamProtocol::Redis),
            &["passfile"],
            "is only for --protocol postgres",
        )?;
        if !protocol.is_some_and(is_database) {
            return Ok(());
        }
        let not_for_databases = ["rebalance-streams", "proxy-protocol", "servers"];
        sources.refuse_if(
            true,
            &not_for_databases,
            "cannot be used with the --protocol of a database",
        )?;
        // This promises encryption, so it must not be ignored in silence wherever it comes from.
        if sources.is_on("tls-ca") {
            let problem = "--tls-ca (or its variable) is for forwarders; for a database use --database-tls-ca";
            return Err(ConfigError::unusable("tls-ca", problem));
        }
        Ok(())
    }

    /// Reads the TLS files, and also returns what reads them again.
    pub(super) fn load(
        &self,
        protocol: Option<StreamProtocol>,
    ) -> Result<(DatabaseSettings, Option<ReloadTls>), ConfigError> {
        if !protocol.is_some_and(is_database) {
            return Ok((DatabaseSettings::default(), None));
        }
        let files = TlsFiles {
            prefix: "listen-tls",
            ca: self.listen_tls_ca.as_deref(),
            cert: self.listen_tls_cert.as_deref(),
            key: self.listen_tls_key.as_deref(),
        };
        let listen_tls = files.load_for_server()?;
        let server_tls = self.tls.load()?;
        let settings = DatabaseSettings::default()
            .role(match self.role {
                RoleName::Primary => DatabaseRole::Primary,
                RoleName::Replica => DatabaseRole::Replica,
                RoleName::Any => DatabaseRole::Any,
            })
            .passfile(self.passfile.clone().filter(|_| protocol == Some(StreamProtocol::Postgres)))
            .listen_tls(listen_tls.clone())
            .server_tls(server_tls.clone());
        Ok((settings, reloader(listen_tls, server_tls)))
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Databases")]
pub(super) struct ObserverDatabase {
    /// The user whom the check logs in as [default: postgres, or Redis's default user]
    #[arg(long, env = "ZKLB_CHECK_USER", value_name = "NAME")]
    check_user: Option<String>,

    /// The file that holds that user's password; it is read for each check
    #[arg(long, env = "ZKLB_CHECK_PASSWORD_FILE", value_name = "FILE", hide_env_values = true)]
    check_password_file: Option<PathBuf>,

    /// How far a replica may be behind its primary before reads leave it
    #[arg(long, env = "ZKLB_MAX_LAG", value_name = "TIME", default_value = "10s", value_parser = time)]
    max_lag: Duration,

    #[command(flatten)]
    tls: DatabaseTls,
}

impl ObserverDatabase {
    pub(super) fn check(
        protocol: Option<StreamProtocol>,
        sources: &Sources,
    ) -> Result<(), ConfigError> {
        refuse_without_database::<Self>(protocol, sources)?;
        let problem = "cannot be used with the --protocol of a database";
        sources.refuse_if(
            protocol.is_some_and(is_database),
            &["rebalance-streams", "check-tcp"],
            problem,
        )
    }

    /// Reads the TLS files, and also returns what reads them again.
    pub(super) fn load(
        &self,
        protocol: Option<StreamProtocol>,
    ) -> Result<(DatabaseCheck, Option<ReloadTls>), ConfigError> {
        if !protocol.is_some_and(is_database) {
            return Ok((DatabaseCheck::default(), None));
        }
        let tls = self.tls.load()?;
        let check = DatabaseCheck::default()
            .user(self.check_user.clone())
            .password_file(self.check_password_file.clone())
            .max_lag(self.max_lag)
            .tls(tls.clone());
        Ok((check, reloader(None, tls)))
    }
}

#[derive(Debug, clap::Args)]
struct DatabaseTls {
    /// Speak only TLS to the database, trusting the CAs in this PEM file; SIGHUP reloads it
    #[arg(long, env = "ZKLB_DATABASE_TLS_CA", value_name = "FILE", hide_env_values = true)]
    database_tls_ca: Option<PathBuf>,

    /// The certificate to show to the database
    #[arg(long, env = "ZKLB_DATABASE_TLS_CERT", value_name = "FILE", hide_env_values = true)]
    database_tls_cert: Option<PathBuf>,

    /// The private key [default: in the certificate's file]
    #[arg(long, env = "ZKLB_DATABASE_TLS_KEY", value_name = "FILE", hide_env_values = true)]
    database_tls_key: Option<PathBuf>,

    /// The name that the database's certificate must have [default: the advertised host]
    #[arg(long, env = "ZKLB_DATABASE_TLS_SERVER_NAME", value_name = "NAME")]
    database_tls_server_name: Option<String>,
}

impl DatabaseTls {
    fn load(&self) -> Result<Option<ClientTls>, ConfigError> {
        let files = TlsFiles {
            prefix: "database-tls",
            ca: self.database_tls_ca.as_deref(),
            cert: self.database_tls_cert.as_deref(),
            key: self.database_tls_key.as_deref(),
        };
        files.load_for_client(self.database_tls_server_name.as_deref())
    }
}

fn refuse_without_database<Config: clap::Args>(
    protocol: Option<StreamProtocol>,
    sources: &Sources,
) -> Result<(), ConfigError> {
    let flags = flags_of::<Config>();
    let settings = Vec::from_iter(flags.iter().filter_map(Arg::get_long));
    sources.refuse_if(
        !protocol.is_some_and(is_database),
        &settings,
        "needs --protocol postgres or redis",
    )
}

fn reloader(listen_tls: Option<ServerTls>, server_tls: Option<ClientTls>) -> Option<ReloadTls> {
    let has_tls = listen_tls.is_some() || server_tls.is_some();
    let reload = move || {
        let listening = listen_tls.iter().try_for_each(ServerTls::reload);
        listening.and(server_tls.iter().try_for_each(ClientTls::reload))
    };
    has_tls.then(|| Arc::new(reload) as _)
}
