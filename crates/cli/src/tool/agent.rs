//! `zklb agent`.

mod clashes;
mod configuration;
mod detach;
mod file;

use std::convert::identity;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use tokio::signal::unix::{Signal, SignalKind, signal};
use zklb_log::{info, plural, warn};
use zklb_sidecar::agent::{Agent, AgentSettings, Changes};

use self::configuration::Configuration;
use crate::flags::access_log::AccessLogFlags;
use crate::flags::admin::AdminFlags;
use crate::flags::control::ControlFlags;
use crate::process::command_line::Typed;
use crate::process::launch::cause;
use crate::process::log;
use crate::process::terminal::say;
use crate::sidecars::{Hooks, Host};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "SIGHUP reloads the file. Flags that are typed here overrule its keys, and the log is at info by default."
)]
pub(crate) struct Flags {
    #[command(flatten)]
    typed: Typed,

    /// A TOML file of [[listener]] and [[server]] tables, whose keys are the flags of client-runner and work-server
    #[arg(long, env = "ZKLB_CONFIG", value_name = "FILE")]
    config: PathBuf,

    /// Only check the file, and the certificates that it names
    #[arg(long)]
    check: bool,

    /// Go on in the background, and exit once that process serves or has failed
    #[arg(long, conflicts_with = "check")]
    detach: bool,

    /// Added once by each process on the way there.
    #[arg(long, hide = true, action = clap::ArgAction::Count)]
    detached: u8,

    #[command(flatten)]
    control: ControlFlags,

    #[command(flatten)]
    admin: AdminFlags,

    #[command(flatten)]
    access_log: AccessLogFlags,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    match flags.detached {
        0 if flags.detach => return detach::start(),
        0 => {}
        detach::AGENT.. => detach::wait_until_orphaned(),
        _ => return detach::pass_on(),
    }
    // First, so that no SIGHUP ends the process.
    let hangups = signal(SignalKind::hangup())?;
    let configuration = Configuration::read(&flags.config)?;
    if flags.check {
        let roles = configuration.roles(identity)?;
        for role in &roles {
            role.validate().await.with_context(|| role.name().to_string())?;
        }
        return Ok(say(format_args!(
            "{} is valid, with {}",
            flags.config.display(),
            plural(roles.len(), "role")
        ))?);
    }
    let mut settings = configuration.process();
    settings.control =
        flags.control.control.clone().filter(|_| flags.typed.has("control")).or(settings.control);
    settings.admin = flags.admin.admin.filter(|_| flags.typed.has("admin")).or(settings.admin);
    let command = Command { flags, configuration, hangups };
    command.adjust_log();
    let host = Host::new()?;
    let _log = match command.flags.typed.has("access-log") {
        true => command.flags.access_log.open()?,
        false => command.configuration.access_log().open()?,
    };
    let roles = command.configuration.roles(|service| host.join(service))?;
    host.run(AgentSettings { labels_roles: true, ..settings }, roles, command).await
}

struct Command {
    flags: Flags,
    /// The one in force.
    configuration: Configuration,
    hangups: Signal,
}

impl Command {
    fn adjust_log(&self) {
        let (level, format) = self.configuration.log();
        let typed = &self.flags.typed;
        log::adjust(
            (!typed.has("log")).then_some(level),
            (!typed.has("log-format")).then_some(format),
        );
    }

    async fn try_reload(&mut self, agent: &mut Agent, host: &Host) -> anyhow::Result<Changes> {
        let configuration = Configuration::read(&self.flags.config)?;
        let fixed = configuration.needs_new_process(&self.configuration);
        ensure!(
            fixed.is_empty(),
            "a change of {} takes a new process; start one with the same control socket",
            fixed.join(" and ")
        );
        let changes = agent.reload(configuration.roles(|service| host.join(service))?).await?;
        self.configuration = configuration;
        self.adjust_log();
        Ok(changes)
    }
}

impl Hooks for Command {
    fn started(&mut self) {
        if self.flags.detach {
            detach::announce();
        }
    }

    async fn reload_wanted(&mut self) {
        self.hangups.recv().await;
    }

    async fn reload(&mut self, agent: &mut Agent, host: &Host) {
        let outcome = self.try_reload(agent, host).await;
        // Also after a bad file, so that a mistake in it does not keep a renewed certificate out.
        for error in agent.reload_tls().await.into_iter().filter_map(Result::err) {
            warn!("keeping the TLS files as they were: {error}");
        }
        match outcome {
            Ok(changes) => info!("reloaded {}: {changes}", self.flags.config.display()),
            Err(error) => warn!("keeping the configuration as it was: {}", cause(&error)),
        }
    }
}
