//! A server's settings.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use zklb_registry::{Host, Service};
use zklb_wire::MAX_HELLO;

use crate::error::BindError;
use crate::server::Server;

/// The settings of a [`Server`] that is not yet listening.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) service: Option<Service>,
    pub(crate) ha: bool,
    pub(crate) ip: Option<IpAddr>,
    pub(crate) advertise: Option<(Host, Option<u16>)>,
    pub(crate) max_connections: Option<NonZeroU32>,
    pub(crate) weight: NonZeroU32,
    pub(crate) zone: Option<String>,
    pub(crate) max_frame: usize,
    pub(crate) max_hello: usize,
    pub(crate) hello_timeout: Duration,
    pub(crate) drain_timeout: Duration,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            service: None,
            ha: false,
            ip: None,
            advertise: None,
            max_connections: None,
            weight: NonZeroU32::MIN,
            zone: None,
            max_frame: 8 << 20,
            max_hello: MAX_HELLO,
            hello_timeout: Duration::from_secs(5),
            drain_timeout: Duration::from_secs(10),
        }
    }

    /// Registers the server under `service`. Without this it never talks to ZooKeeper, and only
    /// clients that are given its address find it.
    pub fn register(mut self, service: Service) -> Self {
        self.service = Some(service);
        self
    }

    /// Makes the server one of an active/standby group: of those under its service, only the elected
    /// one registers and admits.
    ///
    /// When it loses its lease, as it does in a long ZooKeeper outage, its sessions are cut and their
    /// handlers dropped at once, and it stands by again. See [`Session::term`](crate::Session::term).
    pub fn ha(mut self, ha: bool) -> Self {
        self.ha = ha;
        self
    }

    /// The address to listen on. The default is the local end of the route to ZooKeeper, loopback
    /// without ZooKeeper, and every address when another machine's view is advertised.
    pub fn ip(mut self, ip: IpAddr) -> Self {
        self.ip = Some(ip);
        self
    }

    /// What clients should dial, where that is not what the server listens on.
    pub fn advertise(mut self, host: Host, port: Option<u16>) -> Self {
        self.advertise = Some((host, port));
        self
    }

    /// The exact cap on sessions. The process's limit on open files is always a cap too.
    pub fn max_connections(mut self, cap: NonZeroU32) -> Self {
        self.max_connections = Some(cap);
        self
    }

    /// Capacity relative to the other servers: weight 2 draws twice the sessions. The default is 1.
    pub fn weight(mut self, weight: NonZeroU32) -> Self {
        self.weight = weight;
        self
    }

    /// A label for where the server runs, published in its record.
    pub fn zone(mut self, zone: impl Into<String>) -> Self {
        self.zone = Some(zone.into());
        self
    }

    /// The largest payload of a request, reply or push, from 1 KiB to 1 GiB. The default is 8 MiB.
    pub fn max_frame(mut self, bytes: usize) -> Self {
        self.max_frame = bytes.clamp(1 << 10, 1 << 30);
        self
    }

    /// The largest hello. The default is 64 KiB.
    pub fn max_hello(mut self, bytes: usize) -> Self {
        self.max_hello = bytes;
        self
    }

    /// How long a connection has to send its hello and keep its seat. The default is 5 s.
    pub fn hello_timeout(mut self, timeout: Duration) -> Self {
        self.hello_timeout = timeout;
        self
    }

    /// How long handlers get to finish once the server stops or their client has gone. The default
    /// is 10 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.drain_timeout = timeout;
        self
    }

    /// Listens on `port`, or on a free one if it is 0. Does not wait for ZooKeeper.
    pub async fn bind(self, port: u16) -> Result<Server, BindError> {
        Server::bind(self, port).await
    }
}
