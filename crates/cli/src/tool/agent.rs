//! `zklb agent`: runs the roles of a file, and reloads that file at SIGHUP.

mod detach;

use std::convert::identity;
use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use tokio::signal::unix::{Signal, SignalKind, signal};
use zklb_log::{always, plural, warn};
use zklb_sidecar::agent::{Agent, Changes};

use crate::config::agent::AgentConfig;
use crate::config::shared::{AccessLogFile, AdminPort, Control, PidFilePath, ProcessConfig};
use crate::config::sources::Sources;
use crate::process::log;
use crate::process::terminal::print_line;
use crate::sidecars::{Hooks, Host};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "SIGHUP reloads the file, SIGUSR1 opens the logs again, and SIGUSR2 upgrades. Flags that are typed here overrule its keys, and the log is at info by default."
)]
pub(crate) struct Flags {
    #[command(flatten)]
    sources: Sources,

    /// A TOML file of listener and server tables, whose keys are flags of client-runner and work-server
    #[arg(long, env = "ZKLB_CONFIG", value_name = "FILE")]
    config: PathBuf,

    /// Only check the file, and the certificates that it names
    #[arg(long)]
    check: bool,

    /// Go on in the background, and exit once that process serves or has failed; it then logs to syslog, unless it has a file
    #[arg(long, conflicts_with = "check")]
    detach: bool,

    /// Counts how often `--detach` has run this command again. See [`detach`].
    #[arg(long, hide = true, action = clap::ArgAction::Count)]
    detached: u8,

    #[command(flatten)]
    control: Control,

    #[command(flatten)]
    pid_file: PidFilePath,

    #[command(flatten)]
    admin: AdminPort,

    #[command(flatten)]
    access_log: AccessLogFile,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    match flags.detached {
        0 if flags.detach => return detach::start(),
        0 => {}
        detach::AGENT.. => detach::become_daemon().await,
        _ => return detach::spawn_agent(),
    }
    // This comes first, so that a SIGHUP during the start does not end the process.
    let hangups = signal(SignalKind::hangup())?;
    let config = AgentConfig::read(&flags.config)?;
    if flags.check {
        return check(&config, &flags.config).await;
    }
    let process = flags.overrule(config.process.clone());
    let reloader = Reloader { flags, config, hangups };
    reloader.adjust_log();
    let Reloader { flags, config, .. } = &reloader;
    if let Some(path) =
        config.logging.log_file.as_ref().filter(|_| !flags.sources.is_explicit("log-file"))
    {
        log::use_file(path)?;
    }
    ensure!(
        !flags.detach || !process.access_log.is_stdout() || detach::keeps_stdout(),
        "--detach lets go of stdout, so the access log needs a file"
    );
    let host = Host::new()?;
    let _log = process.access_log.open()?;
    let roles = reloader.config.roles(&|service| host.share_session(service))?;
    host.run(&process, true, roles, reloader).await
}

async fn check(config: &AgentConfig, path: &Path) -> anyhow::Result<()> {
    let roles = config.roles(&identity)?;
    for role in &roles {
        role.validate().await.with_context(|| role.name().to_string())?;
    }
    Ok(print_line(format_args!(
        "{} is valid, with {}",
        path.display(),
        plural(roles.len(), "role")
    ))?)
}

impl Flags {
    /// Replaces the file's settings by those that were typed as flags.
    fn overrule(&self, mut process: ProcessConfig) -> ProcessConfig {
        if self.sources.is_explicit("control") {
            process.control = self.control.clone();
        }
        if self.sources.is_explicit("pid-file") {
            process.pid_file = self.pid_file.clone();
        }
        if self.sources.is_explicit("admin") {
            process.admin = self.admin.clone();
        }
        if self.sources.is_explicit("access-log") {
            process.access_log = self.access_log.clone();
        }
        process
    }
}

/// Applies the file again at each SIGHUP.
struct Reloader {
    flags: Flags,
    /// The configuration in force.
    config: AgentConfig,
    hangups: Signal,
}

impl Reloader {
    /// Applies the file's settings for the log, except those that were typed as flags.
    fn adjust_log(&self) {
        let sources = &self.flags.sources;
        log::adjust(
            (!sources.is_explicit("log")).then_some(self.config.logging.log),
            (!sources.is_explicit("log-format")).then_some(self.config.logging.log_format),
        );
    }

    async fn try_reload(&mut self, agent: &mut Agent, host: &Host) -> anyhow::Result<Changes> {
        let config = AgentConfig::read(&self.flags.config)?;
        let fixed = config.changes_that_need_an_upgrade(&self.config);
        ensure!(
            fixed.is_empty(),
            "a change of {} takes a new process; start one with the same control socket",
            fixed.join(" and ")
        );
        let roles = config.roles(&|service| host.share_session(service))?;
        let changes = agent.reload(roles).await?;
        self.config = config;
        self.adjust_log();
        Ok(changes)
    }
}

impl Hooks for Reloader {
    async fn started(&mut self) {
        if self.flags.detach {
            detach::announce().await;
        }
    }

    fn successor_flag(&self) -> Option<&'static str> {
        // Only a detached successor is systemd's own child, and so gets time to drain at a stop.
        (!self.flags.detach && env::var_os("NOTIFY_SOCKET").is_some()).then_some("--detach")
    }

    async fn reload_wanted(&mut self) {
        self.hangups.recv().await;
    }

    async fn reload(&mut self, agent: &mut Agent, host: &Host) {
        let outcome = self.try_reload(agent, host).await;
        // The TLS files are read even if the file is bad, so that a mistake in it does not keep a renewed certificate
        // out.
        for error in agent.reload_tls().await.into_iter().filter_map(Result::err) {
            warn!("keeping the TLS files as they were: {error}");
        }
        // A script may wait for one of these lines.
        match outcome {
            Ok(changes) => always!(INFO, "reloaded {}: {changes}", self.flags.config.display()),
            Err(error) => always!(WARN, "keeping the configuration as it was: {error:#}"),
        }
    }
}
