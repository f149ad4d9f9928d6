//! Observing a program: its own address is registered, with the connections that the kernel counts.

mod census;
mod counter;
mod cpu_budget;
#[cfg_attr(not(target_os = "linux"), path = "observer/no_diagnostics.rs")]
mod diagnostics;
mod socket_count;
mod traffic;
mod walk;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;
use zklb_log::info;
use zklb_net::{is_local, resolve};
use zklb_registry::Address;
use zklb_server::extension::{ExternalServer, ServerHandle};
use zklb_server::{Builder, Monitor};

use crate::error::Error;
use crate::health::Check;
use crate::health::checker::Checker;
use crate::health::probe::Prober;
use crate::observer::counter::Counter;

/// How long the first check waits to learn the advertised address.
const ADDRESS_WAIT: Duration = Duration::from_secs(3);

/// Registers a plain TCP program on this machine, and stays off its data path. It needs Linux.
///
/// Every connection to the program's port counts, whoever made it.
///
/// ```no_run
/// use zklb_sidecar::Observer;
/// use zklb_sidecar::server::{Server, Service, stop_signal};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let settings = Server::builder().register(Service::new("127.0.0.1:2181", "redis")?);
/// Observer::new("127.0.0.1:6379".parse()?, settings).await?.serve(stop_signal()?).await;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct Observer {
    server: ExternalServer,
    pub(crate) checker: Checker,
    counter: Arc<Counter>,
}

impl Observer {
    /// An observer of the program that listens at `program`. It refuses settings of `server` that are for listening or
    /// for requests. The cap is kept by listeners, and those that follow the protocol also move the connections.
    pub async fn new(program: Address, server: Builder) -> Result<Self, Error> {
        let found = resolve(&program).await;
        let found = found.map_err(|cause| Error::Lookup { program: program.clone(), cause })?;
        let local = found
            .into_iter()
            .filter(|address| is_local(address.ip()).unwrap_or(false))
            .min_by_key(SocketAddr::is_ipv6);
        let address = local.ok_or_else(|| Error::Remote(program.clone()))?;
        let name = Some(program.host().clone()).filter(|host| host.ip().is_none());

        let prober = Prober::new(program, server.chosen_protocol(), Bytes::new());
        let counter = Arc::new(Counter::new(address, prober));
        let server = ExternalServer::new(server, address, name)?;
        let enrolled = diagnostics::check(address.port()).and_then(|()| census::enrol(&counter));
        enrolled.map_err(Error::Diagnostics)?;
        Ok(Self { server, checker: Checker::default(), counter })
    }

    /// The program's health check. It goes to the advertised address, as clients do.
    pub fn check(mut self, check: Check) -> Self {
        self.checker.check = check;
        self
    }

    /// Its metrics and readiness, in which a connection is a session.
    pub fn monitor(&self) -> Monitor {
        self.handle().monitor()
    }

    pub(crate) fn handle(&self) -> ServerHandle {
        self.server.handle()
    }

    /// Keeps the program registered, with its health, until `stop` completes. The record then says
    /// `draining` until the connections have gone, or until the drain timeout. Listeners that have no other
    /// server go on using the program.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let Self { server, checker, counter } = self;
        info!("observing {}", counter.prober.program);
        // The first record must not call a busy program empty.
        let mut stop = pin!(stop);
        tokio::select! {
            biased;
            () = counter.first_reading() => counter.publish(&server),
            () = &mut stop => return,
        }
        tokio::select! {
            () = server.serve(stop) => {}
            never = check_advertised(&checker, &counter, &server) => match never {},
            never = counter.keep_publishing(&server) => match never {},
        }
    }
}

/// Checks the program where clients will dial it. A program that serves only loopback would pass a check of
/// `0.0.0.0`, and refuse every client.
async fn check_advertised(
    checker: &Checker,
    counter: &Counter,
    server: &ExternalServer,
) -> Infallible {
    let handle = server.handle();
    let mut advertised = server.advertised();
    let _ = timeout(ADDRESS_WAIT, advertised.wait_for(Option::is_some)).await;
    loop {
        // With no route to ZooKeeper there is no record, but an agent-check still asks for the health.
        let target = advertised.borrow_and_update().clone();
        let target = target.unwrap_or_else(|| counter.prober.program.clone());
        let prober = counter.prober.through(target.clone());
        let has_moved = |now: &Option<Address>| now.as_ref().is_some_and(|now| *now != target);
        tokio::select! {
            never = checker.run(&prober, &handle, drop) => match never {},
            Ok(_) = advertised.wait_for(has_moved) => {}
        }
    }
}
