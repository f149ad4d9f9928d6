//! A server of framed sessions.

use std::net::SocketAddr;
use std::sync::Arc;

use zklb_zk::sys::DescriptorBudget;

use crate::builder::Builder;
use crate::error::BindError;
use crate::lifecycle::Endpoint;
use crate::monitor::Monitor;
use crate::session::handler::Handler;
use crate::session::{Session, connection};

/// A server that listens, and is about to [`serve`](Self::serve).
#[derive(Debug)]
pub struct Server(Endpoint);

impl Builder {
    /// Listens on `port`, or on a free one if it is 0. Does not wait for ZooKeeper.
    pub async fn bind(self, port: u16) -> Result<Server, BindError> {
        let budget = DescriptorBudget::for_server().map_err(BindError::Descriptors)?;
        Endpoint::bind(self, port, budget).await.map(Server)
    }
}

impl Server {
    /// The default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// The server's metrics and readiness. It counts and times nothing unless this is called.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.0.state.clone())
    }

    /// Registers, and serves each session with a handler from `new_handler`, until `stop` completes.
    ///
    /// It then admits nobody, and moves its sessions to other servers. Those that have found none after
    /// half the drain timeout get their replies and a goodbye. No request begins in its last quarter: clients
    /// send those to the next server. It deregisters last.
    ///
    /// Dropping the future cuts the sessions off, and gives up the record and any leadership.
    ///
    /// If a welcome is late, its client may have gone to another server. So a session can briefly have a second
    /// handler, which gets no request and is dropped.
    pub async fn serve<H: Handler>(
        self,
        new_handler: impl Fn(Session) -> H + Send + Sync + 'static,
        stop: impl Future<Output = ()>,
    ) {
        let (state, new_handler) = (self.0.state.clone(), Arc::new(new_handler));
        self.0
            .run(|incoming| connection::run(incoming, state.clone(), new_handler.clone()), stop)
            .await;
    }
}
