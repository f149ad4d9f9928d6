//! Each way of putting a relay of one thread in front of a program.

use std::time::Duration;

use tempfile::NamedTempFile;
use zklb_testkit::procfs::{resident, thread_time};
use zklb_testkit::{Cluster, Process, Program};

use crate::{haproxy, nginx};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contender {
    OneHop,
    HaProxy,
    HaProxySplice,
    HaProxyLargePipes,
    Nginx,
    TwoHops,
    /// One hop with an access log on disk.
    Logging,
}

/// A relay that has been started.
pub struct Hop {
    pub port: u16,
    /// The processes that the bytes go through.
    relays: Vec<Process>,
    pub observer: Option<Process>,
    peer: Option<Program>,
    _log: Option<NamedTempFile>,
}

impl Contender {
    pub const ALL: [Self; 6] = [
        Self::OneHop,
        Self::HaProxy,
        Self::HaProxySplice,
        Self::HaProxyLargePipes,
        Self::Nginx,
        Self::TwoHops,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::OneHop => "zklb",
            Self::HaProxy => "HAProxy",
            Self::HaProxySplice => "HAProxy, splice",
            Self::HaProxyLargePipes => "HAProxy, 1 MiB pipes",
            Self::Nginx => "nginx",
            Self::TwoHops => "zklb, two hops",
            Self::Logging => "zklb, --access-log",
        }
    }

    /// No relay checks the program's health after its start.
    pub async fn start(self, cluster: &Cluster, program: u16) -> Hop {
        const GLOBAL: &str = "nbthread 1\nmaxconn 6000";
        const SPLICE: &str = "option splice-request\noption splice-response";
        let service = format!("--service hop-{program}");
        let sidecar = format!("{service} --check-interval 1h");
        let ours = format!("{service} --threads 1");
        let (forwarder, observer) = match self {
            Self::OneHop | Self::Logging => (None, Some(cluster.observe(program, &sidecar).await)),
            Self::TwoHops => (
                Some(cluster.forward(program, &format!("{sidecar} --threads 1")).await.process),
                None,
            ),
            Self::HaProxy => return haproxy::run([program], GLOBAL, "").await.into(),
            Self::HaProxySplice => return haproxy::run([program], GLOBAL, SPLICE).await.into(),
            Self::HaProxyLargePipes => {
                let global = format!("{GLOBAL}\ntune.pipesize 1048576");
                return haproxy::run([program], &global, SPLICE).await.into();
            }
            Self::Nginx => return nginx::run([program]).await.into(),
        };
        let log = (self == Self::Logging).then(|| NamedTempFile::new().unwrap());
        let logging = log.as_ref().map(|file| format!("--access-log {}", file.path().display()));
        let listener = cluster.listener(&format!("{ours} {}", logging.unwrap_or_default())).await;
        let relays = [listener.process].into_iter().chain(forwarder).collect();
        Hop { port: listener.port, relays, observer, peer: None, _log: log }
    }
}

impl From<Program> for Hop {
    fn from(peer: Program) -> Self {
        Self { port: peer.port, relays: Vec::new(), observer: None, peer: Some(peer), _log: None }
    }
}

impl Hop {
    fn processes(&self) -> impl Iterator<Item = &Process> {
        self.relays.iter().chain(self.peer.as_deref())
    }

    pub fn cpu_time(&self) -> Duration {
        self.processes().map(thread_time).sum()
    }

    pub fn resident(&self) -> usize {
        self.processes().map(resident).sum()
    }
}
