//! Small groups of settings that servers, clients and the subcommands of `zklb` share.
//!
//! A group that names no heading goes under that of the fields before it.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use tracing::level_filters::LevelFilter;
use zklb_registry::settings;
use zklb_server::Networks;
use zklb_sidecar::Relaying;
use zklb_sidecar::agent::AgentSettings;

use super::values::{self, OrOff, SettingFlag, parser};
use crate::process::access_log::AccessLog;
use crate::process::log::Format;

/// The settings that a process with relaying roles has once, however many roles it runs.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Process")]
pub(crate) struct ProcessConfig {
    /// The number of relay threads [default: one per core]
    #[arg(long, env = "ZKLB_THREADS", value_name = "N", value_parser = values::threads)]
    pub(super) threads: Option<NonZeroUsize>,

    #[command(flatten)]
    pub(crate) control: Control,

    #[command(flatten)]
    pub(crate) pid_file: PidFilePath,

    #[command(flatten)]
    pub(crate) admin: AdminPort,

    #[command(flatten)]
    pub(crate) access_log: AccessLogFile,
}

impl ProcessConfig {
    pub(crate) fn agent_settings(&self) -> AgentSettings {
        AgentSettings {
            threads: self.threads,
            control: self.control.control.clone(),
            admin: self.admin.admin,
            ..AgentSettings::default()
        }
    }
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Process")]
pub(crate) struct Control {
    /// A Unix socket; a new process with the same path takes over the ports and streams
    #[arg(long, env = "ZKLB_CONTROL", value_name = "PATH")]
    control: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Process")]
pub(crate) struct PidFilePath {
    /// Keep the id of the process that serves in this file
    #[arg(long, env = "ZKLB_PID_FILE", value_name = "FILE")]
    pub(crate) pid_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Process")]
pub(crate) struct AdminPort {
    /// Serve /metrics, /healthz and /readyz: 9090 on loopback, :9090 on every address
    #[arg(long, env = "ZKLB_ADMIN", value_name = "ADDR", value_parser = values::listening_address)]
    pub(crate) admin: Option<SocketAddr>,
}

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Process")]
pub(crate) struct AccessLogFile {
    /// Append a line of JSON for each connection that ends; - is stdout
    #[arg(long, env = "ZKLB_ACCESS_LOG", value_name = "FILE")]
    access_log: Option<PathBuf>,
}

impl AccessLogFile {
    pub(crate) fn is_stdout(&self) -> bool {
        self.access_log.as_ref().is_some_and(|path| path.as_os_str() == "-")
    }

    /// The caller keeps the log until the last connection has ended.
    pub(crate) fn open(&self) -> anyhow::Result<Option<AccessLog>> {
        self.access_log.as_deref().map(AccessLog::open).transpose()
    }
}

// This has no doc comment, which clap would take for the description of every command.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Logging")]
pub(crate) struct Logging {
    /// What to log: off, error, warn, info or debug
    #[arg(long, env = "ZKLB_LOG", value_name = "LEVEL", default_value = "info", global = true)]
    pub(crate) log: LevelFilter,

    /// The format of the log's lines
    #[arg(long, env = "ZKLB_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    #[arg(global = true, ignore_case = true)]
    pub(crate) log_format: Format,

    /// Append the log to this file in place of stderr; SIGUSR1 opens it again
    #[arg(long, env = "ZKLB_LOG_FILE", value_name = "FILE", global = true)]
    pub(crate) log_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Output {
    /// Print each result as one line of JSON
    #[arg(long, env = "ZKLB_JSON", value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct Zone {
    /// Where this process runs; clients prefer servers in their own zone
    #[arg(long, env = "ZKLB_ZONE", value_parser = values::zone)]
    zone: Option<String>,
}

impl Zone {
    pub(super) fn name(&self) -> Option<String> {
        self.zone.clone().filter(|zone| !zone.is_empty())
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct AllowList {
    /// Admit only these networks, such as 10.0.0.0/8,127.0.0.1; a listener always admits loopback [default: anyone]
    #[arg(long, env = "ZKLB_ALLOW", value_name = "CIDR,...")]
    pub(super) allow: Option<Networks>,
}

#[derive(Debug, clap::Args)]
pub(super) struct DrainTimeout {
    /// How long connections get to move or end after SIGTERM or SIGINT
    #[arg(setting = &settings::DRAIN_TIMEOUT, value_parser = parser(&settings::DRAIN_TIMEOUT))]
    pub(super) drain_timeout: Duration,
}

#[derive(Debug, clap::Args)]
pub(super) struct Keepalive {
    /// How long a stream is silent before TCP keepalive probes its peers, or off
    #[arg(setting = &settings::KEEPALIVE, value_parser = parser(&settings::KEEPALIVE))]
    keepalive: OrOff<Duration>,
}

impl Keepalive {
    /// A role's relay settings. The number of threads is not among them, since the process sets that.
    pub(super) fn relaying(&self) -> Relaying {
        Relaying::default().keepalive(self.keepalive)
    }
}
