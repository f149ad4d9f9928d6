//! The life of a process that runs sidecars: the agent, and either of the other commands in such a role.

use std::cell::{Cell, OnceCell};
use std::future::pending;
use std::net::TcpListener;
use std::pin::pin;

use zklb_log::{info, plural, warn};
use zklb_registry::Service;
use zklb_sidecar::agent::{Agent, AgentSettings, Monitor, RoleSpec};
use zklb_zk::ZooKeeper;

use crate::flags::admin::Admin;
use crate::process::launch::raise_descriptor_limit;
use crate::process::{signals, systemd};

/// What the roles of a process share.
pub(crate) struct Host {
    /// Opened by the first service that needs it.
    zookeeper: OnceCell<ZooKeeper>,
    /// The sockets of socket activation, which must be taken before that.
    activated: Cell<Vec<TcpListener>>,
}

/// What a command does besides running its roles.
pub(crate) trait Hooks {
    /// The roles have started.
    fn started(&mut self) {}

    /// Waits until it is to reload. Safe to cancel.
    async fn reload_wanted(&mut self) {
        pending().await
    }

    async fn reload(&mut self, _: &mut Agent, _: &Host) {}
}

/// Flags never change.
impl Hooks for () {}

impl Host {
    pub(crate) fn new() -> anyhow::Result<Self> {
        Ok(Self { zookeeper: OnceCell::new(), activated: systemd::activated_sockets()?.into() })
    }

    pub(crate) fn join(&self, service: Service) -> Service {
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
    let says_ready = settings.control.is_some() || settings.labels_roles;
    // A signal must not end a successor that may have been given the streams, so it takes effect after the start.
    let mut agent = Agent::start(settings, roles).await?;
    let admin = agent
        .admin_socket()?
        .map(|it| Admin(it).serve(agent.monitor(), Monitor::metrics, Monitor::ready));
    systemd::ready();
    hooks.started();
    if says_ready {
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
