//! Standing in front of a program: the checked pick and an exact cap, and then raw bytes.

pub(crate) mod streams;

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::sync::oneshot;
use zklb_net::sys::{self, DescriptorBudget, TcpListener, Traffic};
use zklb_registry::Address;
use zklb_server::{Acceptor, BindError, Builder, Forwarding, Handover, HealthReport, Monitor};

use crate::error::Error;
use crate::forwarder::streams::Streams;
use crate::health::Check;
use crate::health::probe::Prober;
use crate::locality::rule_out_loop;
use crate::relay::jobs::OwnedJobs;
use crate::relay::settings::Relaying;
use crate::relay::threads::RelayThreads;

/// A server that passes the streams of [`Listener`](crate::Listener)s, or of any client, on to a plain TCP program.
///
/// With a [`stream_protocol`](Builder::stream_protocol) in its settings, it rebalances and drains by asking clients
/// to leave in that protocol.
pub struct Forwarder {
    acceptor: Acceptor,
    health: HealthReport,
    pub(crate) handover: Handover,
    pub(crate) streams: Streams,
    jobs: OwnedJobs,
    program: Address,
    check: Check,
}

/// The settings of a [`Forwarder`] that a framed server does not have.
#[derive(Clone, Debug)]
#[must_use]
pub struct ForwarderBuilder {
    forwarding: Forwarding,
    check: Check,
    proxy_protocol: bool,
    relaying: Relaying,
}

impl Forwarder {
    /// The default settings, for the program that listens at `program`.
    pub fn builder(program: Address) -> ForwarderBuilder {
        let (check, relaying) = Default::default();
        let forwarding =
            Forwarding { program, is_plain: false, accepts_proxy: false, resets: false };
        ForwarderBuilder { forwarding, check, proxy_protocol: false, relaying }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.acceptor.local_addr()
    }

    /// Its metrics and readiness, in which a stream is a session.
    pub fn monitor(&self) -> Monitor {
        self.acceptor.monitor()
    }

    /// Is registered and admits while the program is up, until `stop` completes. It then waits for its
    /// streams until the drain timeout, and resets those that are left.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let Self { mut acceptor, health, streams, jobs: _jobs, program, check, .. } = self;
        let prober = Prober::new(program, streams.preamble(None));
        let (stopping, stopped) = oneshot::channel::<()>();
        acceptor.stop_on(async { _ = stopped.await });
        let stop = async {
            stop.await;
            drop(stopping);
        };
        let report = |found, doubt| {
            health.set(found);
            streams.set_keepalive_trigger(doubt);
        };
        let relay_all = async {
            while let Some(stream) = acceptor.accept().await {
                streams.relay(stream);
            }
        };
        tokio::select! {
            _ = async { tokio::join!(stop, relay_all) } => {}
            never = check.keep(&prober, report) => match never {},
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
        self.forwarding.resets = rebalance_streams;
        self
    }

    /// Takes any TCP client, with no listener, as from behind another balancer. Its port is closed while it drains,
    /// stands by or has no program, so that such a balancer tries another.
    pub fn plain(mut self, plain: bool) -> Self {
        self.forwarding.is_plain = plain;
        self
    }

    /// Has a [plain](Self::plain) forwarder require a PROXY header of either version on each connection. It takes the
    /// sender's word for the addresses.
    pub fn accept_proxy(mut self, accept_proxy: bool) -> Self {
        self.forwarding.accepts_proxy = accept_proxy;
        self
    }

    /// How it relays.
    pub fn relaying(self, relaying: Relaying) -> Self {
        Self { relaying, ..self }
    }

    /// Listens on `port`, or on a free one if it is 0, with the settings of `server`.
    ///
    /// Off loopback, those must say who may connect, by [`Builder::allow`] or by TLS with a client CA, or must choose
    /// the [address](Builder::ip). Otherwise any host would reach the program as if from this one.
    pub async fn bind(self, mut server: Builder, port: u16) -> Result<Forwarder, Error> {
        let address = self.prepare(&mut server, port).await?;
        let socket = sys::listen(address, Traffic::Bytes).await;
        let socket = socket.map_err(|cause| BindError::Listen { address, cause })?;
        let threads = RelayThreads::start(self.relaying.threads).map_err(Error::Threads)?;
        self.on(server, socket, threads)
    }

    /// Completes and checks the settings of `server`, and returns where it is to listen.
    pub(crate) async fn prepare(
        &self,
        server: &mut Builder,
        port: u16,
    ) -> Result<SocketAddr, Error> {
        Ok(server.prepare_forwarder(self.forwarding.clone(), port).await?)
    }

    /// Whether it closes its port while it is out of service.
    pub(crate) fn is_plain(&self) -> bool {
        self.forwarding.is_plain
    }

    pub(crate) fn program(&self) -> &Address {
        &self.forwarding.program
    }

    /// `server` has been [prepared](Self::prepare).
    pub(crate) fn on(
        self,
        server: Builder,
        socket: TcpListener,
        threads: Arc<RelayThreads>,
    ) -> Result<Forwarder, Error> {
        let Self { forwarding, check, proxy_protocol, relaying } = self;
        let budget =
            DescriptorBudget::for_relay(threads.count()).map_err(BindError::Descriptors)?;
        let program = forwarding.program;
        let (acceptor, health, handover) = Acceptor::forwarding(server, socket, budget)?;
        rule_out_loop(acceptor.local_addr(), &program)?;
        let jobs = OwnedJobs::new(threads);
        let streams = Streams::new(jobs.jobs.clone(), program.clone(), relaying, proxy_protocol);
        Ok(Forwarder { acceptor, health, handover, streams, jobs, program, check })
    }
}

impl std::fmt::Debug for Forwarder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Forwarder").field("local_addr", &self.local_addr()).finish_non_exhaustive()
    }
}
