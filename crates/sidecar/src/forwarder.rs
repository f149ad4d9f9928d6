//! The forwarder: a server that stands in front of a plain TCP program, and relays each admitted stream to it.
//!
//! It is a [`StreamServer`], so it has the checked pick and an exact cap. Its [`handler`] dials the program before a
//! listener is welcomed, so that after a failed dial the listener can still try another server. [`streams`] then joins
//! the two sockets on the relay's threads.

mod handler;
pub(crate) mod streams;

use std::net::SocketAddr;
use std::sync::Arc;

use zklb_log::warn;
use zklb_net::sys::{self, DescriptorBudget, TcpListener, Traffic};
use zklb_protocols::StreamProtocol;
use zklb_registry::Address;
use zklb_server::extension::{ServerHandle, StreamOptions, StreamServer, UnboundStreamServer};
use zklb_server::{BindError, Builder, Monitor};

use crate::error::Error;
use crate::forwarder::handler::{Access, Handler};
use crate::forwarder::streams::Streams;
use crate::health::Check;
use crate::health::checker::Checker;
use crate::health::probe::Prober;
use crate::relay::jobs::OwnedJobs;
use crate::relay::settings::Relaying;
use crate::relay::threads::RelayThreads;
use crate::self_dial::rule_out_loop;

/// A server that passes the streams of [`Listener`](crate::Listener)s, or of any client, on to a plain TCP program.
///
/// With a [`stream_protocol`](Builder::stream_protocol) in its settings, it rebalances and drains by asking clients
/// to leave in that protocol.
pub struct Forwarder {
    server: StreamServer,
    handler: Handler,
    jobs: OwnedJobs,
    prober: Prober,
    pub(crate) checker: Checker,
}

/// The settings of a [`Forwarder`] that a framed server does not have.
#[derive(Clone, Debug)]
#[must_use]
pub struct ForwarderBuilder {
    program: Address,
    is_plain: bool,
    accepts_proxy: bool,
    rebalances_streams: bool,
    check: Check,
    proxy_protocol: bool,
    relaying: Relaying,
}

impl Forwarder {
    /// The default settings, for the program that listens at `program`.
    pub fn builder(program: Address) -> ForwarderBuilder {
        ForwarderBuilder {
            program,
            is_plain: false,
            accepts_proxy: false,
            rebalances_streams: false,
            check: Check::default(),
            proxy_protocol: false,
            relaying: Relaying::default(),
        }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.server.local_addr()
    }

    /// The forwarder's metrics and readiness, in which a stream is a session.
    pub fn monitor(&self) -> Monitor {
        self.handle().monitor()
    }

    pub(crate) fn handle(&self) -> ServerHandle {
        self.server.handle()
    }

    pub(crate) fn streams(&self) -> Streams {
        self.handler.streams.clone()
    }

    /// Stays registered, and admits streams whenever the program is up, until `stop` completes. It then waits for its
    /// streams until the drain timeout, and resets those that are left.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let handle = self.handle();
        let streams = self.streams();
        let Self { server, handler, jobs: _jobs, prober, checker } = self;
        let report = |keepalive_trigger| streams.set_keepalive_trigger(keepalive_trigger);
        tokio::select! {
            // Boxed, or its depth would count against the compiler's recursion limit in whoever awaits a forwarder.
            () = Box::pin(server.serve(handler, stop)) => {}
            never = checker.run(&prober, &handle, report) => match never {},
        }
    }
}

impl ForwarderBuilder {
    /// The program's health check.
    pub fn check(self, check: Check) -> Self {
        Self { check, ..self }
    }

    /// Begins each connection to the program with its client's address, in version 2 of the PROXY
    /// protocol. The program must expect that.
    pub fn proxy_protocol(self, proxy_protocol: bool) -> Self {
        Self { proxy_protocol, ..self }
    }

    /// Consents to moves that can lose something, for clients that reconnect. With a
    /// [`stream_protocol`](Builder::stream_protocol) it is the same as [`Builder::rebalance_streams`]. Without one,
    /// the streams over its share are reset, and so are all in a drain.
    pub fn rebalance_streams(mut self, rebalance_streams: bool) -> Self {
        self.rebalances_streams = rebalance_streams;
        self
    }

    /// Accepts any TCP client, with no listener in between, as is needed behind another balancer. The port is then
    /// closed while the forwarder drains, stands by or finds its program down, so that the balancer tries another
    /// server.
    pub fn plain(mut self, plain: bool) -> Self {
        self.is_plain = plain;
        self
    }

    /// Makes a [plain](Self::plain) forwarder require a PROXY header of either version on each connection. The
    /// forwarder trusts the addresses in it.
    pub fn accept_proxy(mut self, accept_proxy: bool) -> Self {
        self.accepts_proxy = accept_proxy;
        self
    }

    /// The settings of the relay.
    pub fn relaying(self, relaying: Relaying) -> Self {
        Self { relaying, ..self }
    }

    /// Listens on `port`, or on a free one if it is 0, with the settings of `server`.
    ///
    /// To listen off loopback, those settings must say who may connect, by [`Builder::allow`] or by TLS with a client
    /// CA, or must choose the [address](Builder::ip). Otherwise any host would reach the program as if from this one.
    pub async fn bind(self, server: Builder, port: u16) -> Result<Forwarder, Error> {
        let unbound = self.prepare(server, port).await?;
        let address = unbound.address();
        let socket = sys::listen(address, Traffic::Bytes).await;
        let socket = socket.map_err(|cause| BindError::Listen { address, cause })?;
        let threads = RelayThreads::start(self.relaying.threads).map_err(Error::Threads)?;
        unbound.on(socket, threads)
    }

    /// Validates the settings, and works out where the forwarder should listen. It opens no port.
    pub(crate) async fn prepare(
        &self,
        mut server: Builder,
        port: u16,
    ) -> Result<UnboundForwarder, Error> {
        if self.accepts_proxy && !self.is_plain {
            return Err(Error::AcceptProxyWithoutPlain);
        }
        if self.rebalances_streams {
            server = server.rebalance_streams(true);
        }
        let restricts_clients = server.restricts_clients();
        let protocol = server.chosen_protocol();
        let access = Access {
            program: self.program.clone(),
            accepts_proxy: self.accepts_proxy,
            may_leave_loopback: restricts_clients || server.chosen_ip().is_some(),
        };
        let options = StreamOptions {
            requires_hello: !self.is_plain,
            closes_port_when_out_of_service: self.is_plain,
            upstream: Some(self.program.clone()),
        };
        let server = UnboundStreamServer::new(server, options, port).await?;
        access.check_exposure(server.address())?;
        Ok(UnboundForwarder { server, access, restricts_clients, protocol, settings: self.clone() })
    }

    /// Whether it takes clients that send no hello. Such a forwarder closes its port while it is out of service.
    pub(crate) fn is_plain(&self) -> bool {
        self.is_plain
    }

    pub(crate) fn program(&self) -> &Address {
        &self.program
    }
}

/// A forwarder whose settings are valid, and which still needs its listening socket and its relay's threads.
pub(crate) struct UnboundForwarder {
    server: UnboundStreamServer,
    access: Access,
    restricts_clients: bool,
    protocol: Option<StreamProtocol>,
    settings: ForwarderBuilder,
}

impl UnboundForwarder {
    /// Where it should listen.
    pub(crate) fn address(&self) -> SocketAddr {
        self.server.address()
    }

    pub(crate) fn on(
        self,
        socket: TcpListener,
        threads: Arc<RelayThreads>,
    ) -> Result<Forwarder, Error> {
        let Self { server, access, restricts_clients, protocol, settings } = self;
        let ForwarderBuilder { program, is_plain, check, proxy_protocol, relaying, .. } = settings;
        let budget =
            DescriptorBudget::for_relay(threads.count()).map_err(BindError::Descriptors)?;
        let server = server.with_listener(socket, budget)?;
        let address = server.local_addr();
        if !is_plain && !restricts_clients && !address.ip().to_canonical().is_loopback() {
            warn!(
                "anyone who can reach {address} reaches the program, as if from this machine; to prevent that, \
                 use --allow, or require client certificates (--tls-cert and --tls-ca)"
            );
        }
        rule_out_loop(address, &program)?;
        let jobs = OwnedJobs::new(threads);
        let streams = Streams::new(jobs.jobs.clone(), program.clone(), relaying, proxy_protocol);
        let prober = Prober::new(program, protocol, streams.preamble(None));
        let checker = Checker { check, ..Checker::default() };
        Ok(Forwarder { server, handler: Handler { access, streams }, jobs, prober, checker })
    }
}

impl std::fmt::Debug for Forwarder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Forwarder").field("local_addr", &self.local_addr()).finish_non_exhaustive()
    }
}
