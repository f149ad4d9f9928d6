//! The server that an operator means, by its id, its address, or that of the program behind it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::time::timeout;
use zklb_net::{is_local, resolve};
use zklb_registry::{Address, Entry, KeptOrder, Snapshot};

/// The length of a shortened UUID. It is enough to tell servers apart, and for a typo to match none.
pub(crate) const SHORT_ID: usize = 8;
const LOOKUP_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Address(Address),
    Id(String),
}

/// The names by which a [`Target`] can refer to a server.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Names<'a> {
    id: Option<&'a str>,
    pub(crate) address: &'a Address,
    program: Option<&'a Address>,
}

impl<'a> From<&'a Entry> for Names<'a> {
    fn from(Entry { id, record, .. }: &'a Entry) -> Self {
        Self { id: Some(id), address: &record.address, program: record.program.as_ref() }
    }
}

impl<'a> From<&'a KeptOrder> for Names<'a> {
    fn from(KeptOrder { id, address, program, .. }: &'a KeptOrder) -> Self {
        Self { id: id.as_deref(), address, program: program.as_ref() }
    }
}

impl Target {
    pub(crate) fn parse(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        if text.contains(':') {
            return Ok(Self::Address(text.parse()?));
        }
        ensure!(text.len() >= SHORT_ID, "write host:port, or an id as \"zklb status\" shows it");
        Ok(Self::Id(text.into()))
    }

    pub(crate) async fn find<'a>(&self, listed: &'a Snapshot) -> anyhow::Result<Option<&'a Entry>> {
        let servers = Vec::from_iter(listed.entries().iter().map(Names::from));
        Ok(self.position(&servers).await?.and_then(|index| listed.entries().get(index)))
    }

    /// The index of the server that is meant. It tries the advertised address or id, then the address of a forwarder's
    /// program, and then what the host's name resolves to.
    pub(crate) async fn position(&self, servers: &[Names<'_>]) -> anyhow::Result<Option<usize>> {
        let matching = |is_match: &dyn Fn(&Names<'_>) -> bool| {
            Vec::from_iter((0..servers.len()).filter(|index| is_match(&servers[*index])))
        };
        let mut found = matching(&|server| match self {
            Self::Address(address) => server.address == address,
            Self::Id(start) => server.id.is_some_and(|id| id.starts_with(start)),
        });
        if let (Self::Address(address), []) = (self, &found[..]) {
            for index in matching(&|server| forwards_to(server, address)) {
                if !address.host().is_loopback() || is_on_this_machine(servers[index].address).await
                {
                    found.push(index);
                }
            }
        }
        if let (Self::Address(address), []) = (self, &found[..]) {
            let sockets = look_up(address).await;
            found = matching(&|Names { address, .. }| {
                let socket = |ip| SocketAddr::new(ip, address.port());
                address.host().ip().is_some_and(|ip| sockets.contains(&socket(ip)))
            });
        }
        match found[..] {
            [] | [_] => Ok(found.pop()),
            _ => bail!(
                "{self} could be any of {} servers; name one by its own address, or by the id that \"zklb status\" shows",
                found.len()
            ),
        }
    }

    pub(crate) async fn require<'a>(
        &self,
        listed: &'a Snapshot,
        service: &str,
    ) -> anyhow::Result<&'a Entry> {
        self.find(listed).await?.with_context(|| self.not_found(service))
    }

    pub(crate) fn not_found(&self, service: &str) -> String {
        format!(
            "{self} is not a server of {service:?}; \"zklb status\" lists them, and --service names another service"
        )
    }
}

async fn look_up(address: &Address) -> HashSet<SocketAddr> {
    timeout(LOOKUP_WITHIN, resolve(address)).await.into_iter().flatten().flatten().collect()
}

async fn is_on_this_machine(address: &Address) -> bool {
    look_up(address).await.iter().any(|socket| is_local(socket.ip()).unwrap_or(false))
}

/// Whether `address` names the program behind `server`. A program on loopback can be named by its forwarder's host.
fn forwards_to(server: &Names<'_>, address: &Address) -> bool {
    server.program.filter(|program| program.port() == address.port()).is_some_and(|program| {
        let is_beside = address.host() == server.address.host() || address.host().is_loopback();
        program.host() == address.host() || program.host().is_loopback() && is_beside
    })
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Id(id) => write!(f, "{id:?}"),
        }
    }
}
