//! Registering another program, which accepts its own connections.

use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::task::JoinSet;
use zklb_log::access::Volume;
use zklb_log::warn;
use zklb_registry::{Address, Host, Protocol};

use super::ServerHandle;
use crate::builder::validation::SettingGroup;
use crate::builder::{Builder, Shedding};
use crate::error::BindError;
use crate::lifecycle::run_registered;
use crate::state::{State, StopGuard};

/// Registers another program under that program's own address, and accepts no connections itself.
///
/// Its owner reports the program's connections and health. It has no record before the first call of
/// [`ServerHandle::set_health`].
///
/// While the service has listeners that follow their clients' protocol, it has them level and drain the program.
#[derive(Debug)]
pub struct ExternalServer {
    state: Arc<State>,
    program: SocketAddr,
    _stop: StopGuard,
}

impl ExternalServer {
    /// A server for the program that listens on `program`. `name` is advertised in place of the program's IP address,
    /// unless the settings advertise another host. Needs a tokio runtime.
    pub fn new(
        settings: Builder,
        program: SocketAddr,
        name: Option<Host>,
    ) -> Result<Self, BindError> {
        if settings.ha {
            return Err(BindError::StandbyOffThePath);
        }
        if settings.tls.is_some() {
            return Err(BindError::TlsOffThePath);
        }
        let advertise = settings.advertise.clone().or(name.map(|name| (name, None)));
        let config = Builder {
            protocol: Protocol::Tcp,
            shedding: Shedding::ThroughListeners,
            is_checked: true,
            advertise,
            ..settings
        };
        config.validate()?;
        let reason = "an observer is not between the program and its clients";
        config.reject(SettingGroup::Port, reason)?;
        let state = State::new(config, None);
        // The program outlives this server, so it can still serve clients that have nowhere else to go.
        state.is_last_resort.store(true, Ordering::Relaxed);
        Ok(Self { _stop: StopGuard(state.clone()), state, program })
    }

    /// The address that it advertises. That is `None` until it serves, and while it waits for a route to ZooKeeper.
    pub fn advertised(&self) -> watch::Receiver<Option<Address>> {
        self.state.advertised.subscribe()
    }

    /// Reports how many connections the program had at the time `revision`, which is in the unit of a record's
    /// revision.
    pub fn counted(&self, connections: u32, revision: u64) {
        self.state.counter.set_connections(connections, revision);
    }

    /// Reports the program's traffic since the last call. Call it about once every
    /// [`TRAFFIC_PERIOD`](super::TRAFFIC_PERIOD).
    pub fn measured(&self, volume: Volume) {
        self.state.count_bytes(volume);
        self.state.review_traffic();
    }

    /// A handle with which to control the server while it runs.
    pub fn handle(&self) -> ServerHandle {
        ServerHandle::new(self.state.clone(), None)
    }

    /// Keeps the program registered until `stop` completes and its connections have gone.
    pub async fn serve(&self, stop: impl Future<Output = ()>) {
        let registered = run_registered(&self.state, self.program, stop.map(|()| JoinSet::new()));
        tokio::select! {
            () = registered => {}
            () = self.warn_if_on_loopback().then(|()| pending()) => {}
        }
    }

    /// A ZooKeeper on another host suggests that there are clients on other hosts. They cannot use a loopback address.
    async fn warn_if_on_loopback(&self) {
        let Some(service) = &self.state.config.service else { return };
        self.handle().settings_loaded().await;
        if let Some(address) = self.state.counter.status().address
            && address.host().is_loopback()
            && !service.ensemble().nodes().iter().all(|node| node.host().is_loopback())
        {
            warn!(
                "only listeners on this host will use {address}; to serve other hosts, have the program listen on \
                 this host's own address, and observe 0.0.0.0:{}",
                address.port()
            );
        }
    }
}
