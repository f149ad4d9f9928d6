//! A server that is only a record, for a program that takes its own connections.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::task::JoinSet;
use zklb_registry::{Host, Protocol};

use crate::builder::Builder;
use crate::error::BindError;
use crate::monitor::Monitor;
use crate::server::live;
use crate::shared::Shared;
use crate::streams::Findings;

/// Registers a program under its own address, and takes no connections itself.
#[derive(Debug)]
#[doc(hidden)]
pub struct Deputy {
    shared: Arc<Shared>,
    program: SocketAddr,
}

impl Deputy {
    /// `name` is advertised in place of the program's IP address, unless the settings have another.
    /// Needs a tokio runtime.
    pub fn new(
        settings: Builder,
        program: SocketAddr,
        name: Option<Host>,
    ) -> Result<Self, BindError> {
        settings.vet()?;
        if settings.ha {
            return Err(BindError::StandbyOffThePath);
        }
        if settings.tls.is_some() {
            return Err(BindError::TlsOffThePath);
        }
        let advertise = settings.advertise.clone().or(name.map(|name| (name, None)));
        let settings = Builder { protocol: Protocol::Tcp, movable: false, advertise, ..settings };
        Ok(Self { shared: Arc::new(Shared::new(settings, u32::MAX)), program })
    }

    pub fn findings(&self) -> Findings {
        Findings(self.shared.tally.clone())
    }

    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.shared.clone())
    }

    pub async fn serve(self, stop: impl Future<Output = ()>) {
        live(&self.shared, self.program, stop.map(|()| JoinSet::new())).await;
    }
}
