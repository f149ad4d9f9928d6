//! Telling which host a loopback address belongs to. Every host has a `127.0.0.1`, so that address alone names no
//! server.

use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};
use zklb_net::{Host, route_to, sys};
use zklb_zk::ConnectString;

use crate::records::record::{Protocol, Record};

/// The host of a server that advertises a loopback address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
#[non_exhaustive]
pub struct Loopback {
    /// The host as an operator knows it, which outlasts a reboot: its end of the route to ZooKeeper, or its name if
    /// that route is on loopback too.
    pub host: Host,
    /// An id that is equal for processes that share a loopback interface, and only for those.
    id: String,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    host: String,
    id: String,
}

impl Loopback {
    /// The loopback of this process.
    pub async fn own(ensemble: &ConnectString) -> Self {
        let routed = route_to(ensemble.nodes(), true).await.filter(|ip| !ip.is_loopback());
        let host = routed.map(Host::from).or_else(|| sys::host_name().parse().ok());
        let host = host.unwrap_or_else(|| IpAddr::from(Ipv4Addr::LOCALHOST).into());
        Self { host, id: sys::loopback_id() }
    }
}

impl TryFrom<Stored> for Loopback {
    type Error = zklb_net::ParseError;

    fn try_from(Stored { host, id }: Stored) -> Result<Self, Self::Error> {
        Ok(Self { host: host.parse()?, id })
    }
}

impl From<Loopback> for Stored {
    fn from(Loopback { host, id }: Loopback) -> Self {
        Self { host: host.to_string(), id }
    }
}

/// Where a reader of records is, which decides the loopback addresses that it may dial.
#[derive(Clone, Debug)]
pub struct Locality {
    loopback_id: String,
    is_zookeeper_on_loopback: bool,
}

impl Locality {
    /// The locality of this process, which reads from `ensemble`.
    pub fn new(ensemble: &ConnectString) -> Self {
        Self {
            loopback_id: sys::loopback_id(),
            is_zookeeper_on_loopback: ensemble.nodes().iter().all(|it| it.host().is_loopback()),
        }
    }

    /// Whether a dial from here may go to the address in `record`.
    ///
    /// A record may not say whose loopback it means, as those of other registries never do. Such a server is tried if
    /// its hello will name the service. A plain one is used only if ZooKeeper is on loopback too, as on a single
    /// machine.
    pub fn reaches(&self, record: &Record) -> bool {
        match &record.loopback {
            _ if !record.address.host().is_loopback() => true,
            Some(loopback) => loopback.id == self.loopback_id,
            None => record.protocol != Protocol::Tcp || self.is_zookeeper_on_loopback,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loopback_address_is_dialled_on_its_own_host_or_where_a_hello_proves_the_service() {
        for (address, protocol, owner, is_zookeeper_on_loopback, expected) in [
            ("10.0.0.5:1", Protocol::Tcp, None, false, true),
            ("127.0.0.1:1", Protocol::Tcp, Some("here"), false, true),
            ("127.0.0.1:1", Protocol::Tcp, Some("there"), true, false),
            ("[::1]:1", Protocol::Stream, Some("there"), true, false),
            ("localhost:1", Protocol::Framed, Some("there"), false, false),
            ("localhost:1", Protocol::Tcp, None, false, false),
            ("127.0.0.1:1", Protocol::Tcp, None, true, true),
            ("127.0.0.1:1", Protocol::Stream, None, false, true),
            ("127.0.0.1:1", Protocol::Framed, None, false, true),
        ] {
            let loopback = owner.map(|id| Loopback { host: "db".parse().unwrap(), id: id.into() });
            let record = Record { loopback, ..Record::new(address.parse().unwrap(), protocol) };
            let locality = Locality { loopback_id: "here".into(), is_zookeeper_on_loopback };
            assert_eq!(locality.reaches(&record), expected, "{record:?}");
        }
    }
}
