//! Standing for another program: reporting its health, and registering one that takes its own connections.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::task::JoinSet;
use zklb_log::access::Volume;
use zklb_registry::{Address, Host, Protocol};

use crate::builder::Builder;
use crate::error::BindError;
use crate::handover::Handover;
use crate::lifecycle::run_registered;
use crate::monitor::Monitor;
use crate::state::counter::{ConnectionCounter, Health};
use crate::state::{State, StopGuard};

/// Takes what is found out about a program, which is down until it is said to be up.
#[derive(Clone, Debug)]
pub struct HealthReport(Arc<ConnectionCounter>);

impl HealthReport {
    pub(crate) fn new(state: &State) -> Self {
        state.counter.set_health(Health::Failing);
        Self(state.counter.clone())
    }

    /// Sets the program's health, as its checks found it.
    pub fn set(&self, health: Health) {
        self.0.set_health(health);
    }
}

/// Registers a program under its own address, and takes no connections itself.
#[derive(Debug)]
pub struct ExternalServer {
    state: Arc<State>,
    program: SocketAddr,
    _stop: StopGuard,
}

impl ExternalServer {
    /// `name` is advertised in place of the program's IP address, unless the settings have another.
    /// Needs a tokio runtime.
    pub fn new(
        settings: Builder,
        program: SocketAddr,
        name: Option<Host>,
    ) -> Result<(Self, HealthReport), BindError> {
        if settings.ha {
            return Err(BindError::StandbyOffThePath);
        }
        if settings.tls.is_some() {
            return Err(BindError::TlsOffThePath);
        }
        let advertise = settings.advertise.clone().or(name.map(|name| (name, None)));
        let config = Builder {
            protocol: Protocol::Tcp,
            movable: false,
            is_external: true,
            advertise,
            ..settings
        };
        config.vet()?;
        let state = State::new(config, u32::MAX);
        let health = HealthReport::new(&state);
        Ok((Self { _stop: StopGuard(state.clone()), state, program }, health))
    }

    /// The address that it advertises, which is known once it serves and has any route that it needs.
    pub fn advertised(&self) -> watch::Receiver<Option<Address>> {
        self.state.advertised.subscribe()
    }

    /// The program had this many connections at the time `revision`.
    pub fn counted(&self, connections: u32, revision: u64) {
        self.state.counter.set_connections(connections, revision);
    }

    /// So much has passed since the last call, which was about a [period](crate::TRAFFIC_PERIOD) ago.
    pub fn measured(&self, volume: Volume) {
        self.state.count_bytes(volume);
        self.state.review_traffic();
    }

    /// Its metrics and readiness.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.state.clone())
    }

    /// The handle by which an agent takes it through its stages.
    pub fn handover(&self) -> Handover {
        Handover { state: self.state.clone(), pending: Arc::default() }
    }

    /// Keeps the program registered until `stop` completes and its connections have gone.
    pub async fn serve(&self, stop: impl Future<Output = ()>) {
        run_registered(&self.state, self.program, stop.map(|()| JoinSet::new())).await;
    }
}
