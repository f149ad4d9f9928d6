//! Standing beside a program: its own address is registered, with the connections that the kernel counts.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustix::time::{ClockId, clock_gettime};
use tokio::net::lookup_host;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{info, warn};
use zklb_registry::{Address, Record};
use zklb_server::streams::{Deputy, Findings};
use zklb_server::{Builder, Monitor};

use crate::census::Census;
use crate::check::Check;
use crate::error::Error;
use crate::locality::is_local;
use crate::os::sockets_on_port;
use crate::probe::Prober;

/// The pause after a count that found a change, and after one that found none: at least a time, and at
/// least a multiple of the processor time that the count took.
const BUSY: (Duration, u32) = (Duration::from_millis(25), 20);
const QUIET: (Duration, u32) = (Duration::from_millis(100), 50);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// Registers a plain TCP program on this machine, and stays off its data path. It needs Linux.
///
/// Every connection to the program's port counts, whoever made it.
#[derive(Debug)]
#[must_use]
pub struct Observer {
    deputy: Deputy,
    check: Check,
    counter: Counter,
}

#[derive(Clone, Debug)]
struct Counter {
    program: SocketAddr,
    prober: Arc<Prober>,
}

impl Observer {
    /// One for the program that listens at `program`. Of the settings of `server`, those for listening,
    /// requests and rebalancing have no effect, and it is the listeners that keep to the cap.
    pub async fn new(program: Address, server: Builder) -> Result<Self, Error> {
        let found = lookup_host(program.as_pair()).await;
        let found = found.map_err(|cause| Error::Lookup { program: program.clone(), cause })?;
        let local = found.filter(|address| is_local(address.ip())).min_by_key(SocketAddr::is_ipv6);
        let address = local.ok_or_else(|| Error::Remote(program.clone()))?;
        let name = Some(program.host().clone()).filter(|host| host.ip().is_none());

        let counter =
            Counter { program: address, prober: Prober::new(program, Bytes::new()).into() };
        let deputy = Deputy::new(server, address, name)?;
        // The first record must not call a busy program empty.
        let revision = Record::revision_now();
        let (census, _) = counter.count().await.map_err(Error::Diagnostics)?;
        deputy.findings().counted(census.connections, revision);
        Ok(Self { deputy, check: Check::default(), counter })
    }

    /// The program's health check.
    pub fn check(self, check: Check) -> Self {
        Self { check, ..self }
    }

    /// Its metrics and readiness, in which a connection is a session.
    pub fn monitor(&self) -> Monitor {
        self.deputy.monitor()
    }

    /// Keeps the program registered while it is up, until `stop` completes. The record then says
    /// `draining` until the connections have gone, or until the drain timeout.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let Self { deputy, check, counter } = self;
        let findings = deputy.findings();
        info!("observing {}", counter.prober.program);
        tokio::select! {
            () = deputy.serve(stop) => {}
            never = check.keep(&counter.prober, &findings) => match never {},
            never = counter.keep(&findings) => match never {},
        }
    }
}

impl Counter {
    async fn keep(&self, findings: &Findings) -> Infallible {
        let (mut last, mut is_failing) = (None, false);
        loop {
            let revision = Record::revision_now();
            let (census, cost) = match self.count().await {
                Ok(counted) => counted,
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        warn!("{}; the count is stale", Error::Diagnostics(error));
                    }
                    sleep(AFTER_FAILURE).await;
                    continue;
                }
            };
            is_failing = false;
            let before = last.replace(census);
            if !census.is_listening && before.is_none_or(|before| before.is_listening) {
                warn!(
                    "nothing listens on port {} here, so there is nothing to count",
                    self.program.port()
                );
            }
            let (pause, multiple) = if before == Some(census) {
                QUIET
            } else {
                findings.counted(census.connections, revision);
                BUSY
            };
            sleep(pause.max(cost * multiple)).await;
        }
    }

    /// A census, and the processor time that it took.
    async fn count(&self) -> io::Result<(Census, Duration)> {
        let Self { program, prober } = self.clone();
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let count = move || {
            let (began, probe) = (used(), prober.port());
            let sockets = sockets_on_port(program.port())?;
            let census = Census::of(&sockets, program.ip().to_canonical(), &[probe, prober.port()]);
            Ok((census, used().saturating_sub(began)))
        };
        spawn_blocking(count).await?
    }
}
