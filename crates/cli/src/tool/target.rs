//! The server that an operator means, by its id, its address, or that of the program behind it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::time::timeout;
use zklb_registry::{Address, Entry, Record, Snapshot};
use zklb_zk::net::{is_local, resolve};

/// The start of a UUID that tells a server from its peers, and that no slip of the finger matches.
pub(crate) const SHORT_ID: usize = 8;
const LOOKUP_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) enum Target {
    Address(Address),
    Id(String),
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

    /// A host may also go by another name than the one that it advertises.
    pub(crate) async fn find<'a>(&self, listed: &'a Snapshot) -> anyhow::Result<Option<&'a Entry>> {
        let those = |is_it: &dyn Fn(&Entry) -> bool| {
            Vec::from_iter(listed.entries().iter().filter(|e| is_it(e)))
        };
        let mut found = those(&|entry| match self {
            Self::Address(address) => entry.record.address == *address,
            Self::Id(start) => entry.id.starts_with(start),
        });
        if let (Self::Address(address), []) = (self, &found[..]) {
            for entry in those(&|entry| forwards_to(&entry.record, address)) {
                if !address.host().is_loopback() || is_on_this_machine(&entry.record.address).await
                {
                    found.push(entry);
                }
            }
        }
        if let (Self::Address(address), []) = (self, &found[..]) {
            let sockets = look_up(address).await;
            found = those(&|Entry { record, .. }| {
                let socket = |ip| SocketAddr::new(ip, record.address.port());
                record.address.host().ip().is_some_and(|ip| sockets.contains(&socket(ip)))
            });
        }
        match found[..] {
            [] | [_] => Ok(found.pop()),
            _ => bail!(
                "{self} could be any of {} servers; name one by its own address or its whole id",
                found.len()
            ),
        }
    }

    pub(crate) async fn require<'a>(
        &self,
        listed: &'a Snapshot,
        service: &str,
    ) -> anyhow::Result<&'a Entry> {
        let hint = "\"zklb status\" lists them";
        self.find(listed)
            .await?
            .with_context(|| format!("{self} is not a server of {service:?}; {hint}"))
    }
}

async fn look_up(address: &Address) -> HashSet<SocketAddr> {
    timeout(LOOKUP_WITHIN, resolve(address)).await.into_iter().flatten().flatten().collect()
}

async fn is_on_this_machine(address: &Address) -> bool {
    look_up(address).await.iter().any(|socket| is_local(socket.ip()).unwrap_or(false))
}

/// A program on its forwarder's loopback also goes by that forwarder's host.
fn forwards_to(record: &Record, address: &Address) -> bool {
    record.program.as_ref().filter(|program| program.port() == address.port()).is_some_and(
        |program| {
            let is_beside = address.host() == record.address.host() || address.host().is_loopback();
            program.host() == address.host() || program.host().is_loopback() && is_beside
        },
    )
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Id(id) => write!(f, "{id:?}"),
        }
    }
}
