//! The main loop of a process that runs sidecars, which is `zklb agent` or another command in a sidecar's role.
//!
//! The process serves until a signal or a successor comes, and tells systemd of each change of state.

use std::cell::{Cell, OnceCell};
use std::future::pending;
use std::net::TcpListener;
use std::pin::pin;

use futures_util::future::OptionFuture;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::task::AbortOnDropHandle;
use zklb_log::{info, warn};
use zklb_registry::Service;
use zklb_sidecar::agent::{Agent, AgentSettings, Monitor, RoleSpec};
use zklb_zk::ZooKeeper;

use crate::config::shared::ProcessConfig;
use crate::config::sidecar::SidecarConfig;
use crate::process::admin::Admin;
use crate::process::pid_file::PidFile;
use crate::process::{raise_descriptor_limit, reload, rotation, signals, systemd, upgrade};

/// Runs the one role that the flags of `work-server` or `client-runner` describe.
pub(crate) async fn run_alone(config: &dyn SidecarConfig) -> anyhow::Result<()> {
    let host = Host::new()?;
    let process = config.process();
    let _log = process.access_log.open()?;
    let role = config.spec(&|service| host.share_session(service))?;
    let reload_tls = role.reload_tls.clone();
    let _reload = reload::on_hangup(reload_tls, |reload| reload(), config.zookeeper().has_tls())?;
    host.run(&process, false, vec![role], ()).await
}

/// What the roles of a process share.
pub(crate) struct Host {
    /// The session, which is opened for the first service that needs it.
    zookeeper: OnceCell<ZooKeeper>,
    /// The sockets from systemd. Taking them changes the environment, so it must come before any name is looked up.
    activated: Cell<Vec<TcpListener>>,
    /// SIGUSR2, which asks for an upgrade. It is caught from the start, since it would otherwise end the process.
    upgrades: Cell<Option<Signal>>,
    _rotation: [AbortOnDropHandle<()>; 2],
}

/// What a command does besides running its roles.
pub(crate) trait Hooks {
    /// Called once the roles have started.
    async fn started(&mut self) {}

    /// A flag that a successor needs besides this process's own.
    fn successor_flag(&self) -> Option<&'static str> {
        None
    }

    /// Waits until a reload is requested. Safe to cancel.
    async fn reload_wanted(&mut self) {
        pending().await
    }

    async fn reload(&mut self, _: &mut Agent, _: &Host) {}
}

/// A command that is configured by flags has nothing to reload.
impl Hooks for () {}

impl Host {
    pub(crate) fn new() -> anyhow::Result<Self> {
        Ok(Self {
            zookeeper: OnceCell::new(),
            activated: systemd::activated_sockets()?.into(),
            upgrades: Some(signal(SignalKind::user_defined2())?).into(),
            _rotation: rotation::on_signals()?,
        })
    }

    /// Gives `service` the process's one ZooKeeper session.
    pub(crate) fn share_session(&self, service: Service) -> Service {
        let session = self.zookeeper.get_or_init(|| ZooKeeper::open(service.zookeeper().clone()));
        service.with_session(session.clone())
    }

    /// Serves until a signal or a successor, and then until the last stream has gone.
    pub(crate) async fn run(
        self,
        process: &ProcessConfig,
        labels_roles: bool,
        roles: Vec<RoleSpec>,
        hooks: impl Hooks,
    ) -> anyhow::Result<()> {
        raise_descriptor_limit()?;
        let pid_file = process.pid_file.pid_file.clone().map(PidFile::prepare).transpose()?;
        let settings = AgentSettings {
            labels_roles,
            activated: self.activated.take(),
            ..process.agent_settings()
        };
        let outcome = serve(settings, roles, pid_file, hooks, &self).await;
        if let Some(session) = self.zookeeper.get() {
            session.close().await;
        }
        outcome
    }
}

async fn serve(
    settings: AgentSettings,
    roles: Vec<RoleSpec>,
    mut pid_file: Option<PidFile>,
    mut hooks: impl Hooks,
    host: &Host,
) -> anyhow::Result<()> {
    let mut stop = pin!(signals::stop()?);
    let mut upgrades = host.upgrades.take();
    let has_control = settings.control.is_some();
    let logs_ready = has_control || settings.labels_roles;
    // A signal must not end a successor that may have been given the streams, so it takes effect after the start.
    let mut agent = Agent::start(settings, roles).await?;
    let admin = agent
        .admin_socket()?
        .map(|it| Admin(it).serve(agent.monitor(), Monitor::metrics, Monitor::ready));
    pid_file.iter_mut().for_each(PidFile::publish);
    systemd::ready();
    if logs_ready {
        info!("ready");
    }
    hooks.started().await;
    let has_successor = loop {
        let successor = tokio::select! {
            biased;
            () = &mut stop => break false,
            () = hooks.reload_wanted() => {
                systemd::reloading();
                hooks.reload(&mut agent, host).await;
                systemd::ready();
                continue;
            }
            Some(_) = OptionFuture::from(upgrades.as_mut().map(Signal::recv)) => {
                match has_control {
                    true => upgrade::start_successor(hooks.successor_flag()),
                    false => warn!("ignoring SIGUSR2, since an upgrade needs --control"),
                }
                continue;
            }
            successor = agent.next_successor() => successor?,
        };
        let pid = successor.pid.unwrap_or_default().unsigned_abs();
        if upgrade::would_end_container_of(pid) {
            let reason = "it is its container's main process, whose exit would end the new one too; \
                          send it SIGHUP to reload, or start the new one in a container of its own";
            warn!("process {pid} may not take over from this one: {reason}");
            successor.refuse(reason).await;
            continue;
        }
        let outcome = tokio::select! {
            () = &mut stop => break false,
            outcome = agent.hand_over(successor) => outcome,
        };
        match outcome {
            Ok(_) => {
                systemd::succeeded_by(pid);
                info!("handed over to process {pid}");
                break true;
            }
            Err(error) => warn!("the hand-over has failed, so this process goes on: {error}"),
        }
    };
    if has_successor {
        drop(admin);
        pid_file.take().into_iter().for_each(PidFile::leave);
        tokio::select! {
            ended = agent.ended() => return Ok(ended?),
            () = stop => {}
            never = rotation::without_signals() => match never {},
        }
    } else {
        systemd::stopping();
    }
    agent.stop();
    Ok(agent.ended().await?)
}
