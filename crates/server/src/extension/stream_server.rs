//! A server of byte streams that hands each admitted socket to a [`StreamHandler`].

use std::net::SocketAddr;
use std::sync::Arc;

use zklb_net::sys::{DescriptorBudget, TcpListener};
use zklb_registry::{Address, Protocol};

use super::{ServerHandle, StreamHandler};
use crate::builder::{Builder, Shedding};
use crate::error::BindError;
use crate::lifecycle::endpoint::Endpoint;
use crate::presence::address::listening_address;
use crate::stream::admit;

/// The settings of a [`StreamServer`] that a [`Builder`] does not have.
#[derive(Clone, Debug, Default)]
pub struct StreamOptions {
    /// Whether each connection must begin with zklb's hello. Such a client can be told why it is refused, and then
    /// tries another server. Without a hello, any TCP client is admitted, and a refused one is reset.
    pub requires_hello: bool,
    /// Whether the port is closed while the server is down, draining or a standby. A balancer that reads no record
    /// then sends its connections elsewhere.
    pub closes_port_when_out_of_service: bool,
    /// Where the server passes its streams on to. It is published in the record, for operators to see.
    pub upstream: Option<Address>,
}

/// A server that admits and counts streams, and leaves their bytes to a [`StreamHandler`].
///
/// It admits nobody until [`ServerHandle::set_health`] says that it is up.
///
/// It sheds streams only if the settings give it a way. With a [`stream_protocol`](Builder::stream_protocol), clients
/// are asked to leave in that protocol. With only [`rebalance_streams`](Builder::rebalance_streams), the handler must
/// reset each stream for which [`StreamGuard::cause_to_reset`](super::StreamGuard::cause_to_reset) says so.
#[derive(Debug)]
pub struct StreamServer(Endpoint);

/// A [`StreamServer`] whose settings are valid, and which still needs its listening socket.
#[derive(Debug)]
pub struct UnboundStreamServer {
    config: Builder,
    address: SocketAddr,
}

impl UnboundStreamServer {
    /// Validates the settings, and works out where the server should listen. It opens no port.
    pub async fn new(
        settings: Builder,
        options: StreamOptions,
        port: u16,
    ) -> Result<Self, BindError> {
        let shedding = match settings.stream_protocol {
            Some(_) => Shedding::Ask,
            None if settings.rebalances_streams => Shedding::Reset,
            None => Shedding::Never,
        };
        let mut config = Builder {
            protocol: if options.requires_hello { Protocol::Stream } else { Protocol::Tcp },
            shedding,
            closes_port_when_out_of_service: options.closes_port_when_out_of_service,
            upstream: options.upstream,
            is_checked: true,
            ..settings
        };
        config.validate()?;
        let address = listening_address(&mut config, port).await;
        Ok(Self { config, address })
    }

    /// Where the server should listen. While there is no route to ZooKeeper this may be on loopback, and the server
    /// then moves to the right address by itself. See [`StreamHandler::check_address`].
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Completes the server with a socket that listens on [`Self::address`], be it new or inherited. `budget` limits
    /// its connections. Needs a tokio runtime.
    pub fn with_listener(
        self,
        listener: TcpListener,
        budget: DescriptorBudget,
    ) -> Result<StreamServer, BindError> {
        let endpoint = Endpoint::new(self.config, listener, budget).map_err(BindError::Listener)?;
        Ok(StreamServer(endpoint))
    }
}

impl StreamServer {
    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// A handle with which to control the server while it runs.
    pub fn handle(&self) -> ServerHandle {
        ServerHandle::new(self.0.state.clone(), Some(self.0.pending.clone()))
    }

    /// Registers, and gives `handler` each admitted stream, until `stop` completes. It then closes its port, waits for
    /// its streams until the drain timeout, cuts off those that are left, and deregisters.
    ///
    /// Dropping the future cuts the streams off, and gives up the record and any leadership.
    pub async fn serve(self, handler: impl StreamHandler, stop: impl Future<Output = ()>) {
        let Self(mut endpoint) = self;
        let state = endpoint.state.clone();
        let handler = Arc::new(handler);
        let checker = handler.clone();
        endpoint.check_address = Box::new(move |address| checker.check_address(address));
        endpoint.run(|incoming| admit::run(incoming, state.clone(), handler.clone()), stop).await;
    }
}
