//! The main loop of a process that runs sidecars, which is `zklb agent` or another command in a sidecar's role.
//!
//! The process serves until a signal or a successor comes, and tells systemd of each change of state.

use std::cell::{Cell, OnceCell};
use std::future::pending;
use std::net::TcpListener;
use std::pin::pin;

use zklb_log::{info, plural, warn};
use zklb_registry::Service;
use zklb_sidecar::agent::{Agent, AgentSettings, Monitor, RoleSpec};
use zklb_zk::ZooKeeper;

use crate::config::sidecar::SidecarConfig;
use crate::process::admin::Admin;
use crate::process::{raise_descriptor_limit, reload, signals, systemd};

/// Runs the one role that the flags of `work-server` or `client-runner` describe.
pub(crate) async fn run_alone(config: &dyn SidecarConfig) -> anyhow::Result<()> {
    let host = Host::new()?;
    let process = config.process();
    let _log = process.access_log.open()?;
    let role = config.spec(&|service| host.share_session(service))?;
    let reload_tls = role.reload_tls.clone();
    let _reload = reload::on_hangup(reload_tls, |reload| reload(), config.zookeeper().has_tls())?;
    host.run(process.agent_settings(), vec![role], ()).await
}

/// What the roles of a process share.
pub(crate) struct Host {
    /// The session, which is opened for the first service that needs it.
    zookeeper: OnceCell<ZooKeeper>,
    /// The sockets from systemd. Taking them changes the environment, so it must come before any name is looked up.
    activated: Cell<Vec<TcpListener>>,
}

/// What a command does besides running its roles.
pub(crate) trait Hooks {
    /// Called once the roles have started.
    fn started(&mut self) {}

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
        Ok(Self { zookeeper: OnceCell::new(), activated: systemd::activated_sockets()?.into() })
    }

    /// Gives `service` the process's one ZooKeeper session.
    pub(crate) fn share_session(&self, service: Service) -> Service {
        let session = self.zookeeper.get_or_init(|| ZooKeeper::open(service.zookeeper().clone()));
        service.with_session(session.clone())
    }

    /// Serves until a signal or a successor, and then until the last stream has gone.
    pub(crate) async fn run(
        self,
        settings: AgentSettings,
        roles: Vec<RoleSpec>,
        hooks: impl Hooks,
    ) -> anyhow::Result<()> {
        raise_descriptor_limit()?;
        let outcome = serve(
            AgentSettings { activated: self.activated.take(), ..settings },
            roles,
            hooks,
            &self,
        )
        .await;
        if let Some(session) = self.zookeeper.get() {
            session.close().await;
        }
        outcome
    }
}

async fn serve(
    settings: AgentSettings,
    roles: Vec<RoleSpec>,
    mut hooks: impl Hooks,
    host: &Host,
) -> anyhow::Result<()> {
    let mut stop = pin!(signals::stop()?);
    let logs_ready = settings.control.is_some() || settings.labels_roles;
    // A signal must not end a successor that may have been given the streams, so it takes effect after the start.
    let mut agent = Agent::start(settings, roles).await?;
    let admin = agent
        .admin_socket()?
        .map(|it| Admin(it).serve(agent.monitor(), Monitor::metrics, Monitor::ready));
    systemd::ready();
    hooks.started();
    if logs_ready {
        info!("ready");
    }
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
            successor = agent.next_successor() => successor?,
        };
        let pid = successor.pid.unwrap_or_default().unsigned_abs();
        let outcome = tokio::select! {
            () = &mut stop => break false,
            outcome = agent.hand_over(successor) => outcome,
        };
        match outcome {
            Ok(streams) => {
                systemd::succeeded_by(pid);
                info!("handed {} over to process {pid}", plural(streams, "stream"));
                break true;
            }
            Err(error) => warn!("the hand-over has failed, so this process goes on: {error}"),
        }
    };
    if has_successor {
        drop(admin);
        tokio::select! {
            ended = agent.ended() => return Ok(ended?),
            () = stop => {}
        }
    } else {
        systemd::stopping();
    }
    agent.stop();
    Ok(agent.ended().await?)
}
