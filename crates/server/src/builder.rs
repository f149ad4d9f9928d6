//! A server's settings.

pub(crate) mod networks;
pub(crate) mod validation;

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::time::Duration;

use zklb_net::tls::{ClientTls, ServerTls};
use zklb_protocols::StreamProtocol;
use zklb_registry::settings::value::YEAR;
use zklb_registry::settings::value::{MAX_WEIGHT, MIN_HELLO, PACES, SIZES};
use zklb_registry::settings::{
    Balance, MAX_BUFFERED, MAX_CONNECTIONS, MAX_FRAME, MAX_HANDSHAKES, MAX_HELLO, SLOW_START,
    ServerSettings,
};
use zklb_registry::{Address, Host, Protocol, Service};

use self::networks::Networks;
use crate::stage::{Identity, Stage};

/// The settings of a [`Server`](crate::Server) or an [`Acceptor`](crate::Acceptor) that is not yet listening.
///
/// The service's live settings overrule the weight, the caps on sessions and requests, the timeouts and those of
/// rebalancing.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) service: Option<Service>,
    pub(crate) protocol: Protocol,
    pub(crate) shedding: Shedding,
    /// Whether the handlers keep nothing that a move would lose.
    pub(crate) is_stateless: bool,
    pub(crate) stream_protocol: Option<StreamProtocol>,
    /// Whether streams may be moved for balance even if that can lose something.
    pub(crate) rebalances_streams: bool,
    /// Whether the port is closed while the server is down, draining or a standby.
    pub(crate) closes_port_when_out_of_service: bool,
    /// Where the server passes its streams on to, as published in its record.
    pub(crate) upstream: Option<Address>,
    /// Whether the server's owner checks a program, and reports its health.
    pub(crate) is_checked: bool,
    /// `None` if the delay follows from the readiness probes.
    pub(crate) drain_delay: Option<Duration>,
    pub(crate) first_stage: Stage,
    pub(crate) predecessor: Option<Identity>,
    pub(crate) ha: bool,
    pub(crate) ip: Option<IpAddr>,
    /// Set if the server should listen on the local end of its route to ZooKeeper, and had no such route at its start.
    pub(crate) awaits_route: bool,
    pub(crate) allowed: Option<Networks>,
    pub(crate) advertise: Option<(Host, Option<u16>)>,
    pub(crate) admin: Option<SocketAddr>,
    pub(crate) zone: Option<String>,
    pub(crate) tls: Option<ServerTls>,
    /// How the server dials its peers, to hand keys over.
    pub(crate) peer_tls: Option<ClientTls>,
    pub(crate) key_idle_timeout: Duration,
    pub(crate) max_handshakes: NonZeroU32,
    pub(crate) max_frame: usize,
    pub(crate) max_buffered: usize,
    pub(crate) max_hello: usize,
    pub(crate) slow_start: Duration,
    /// The settings that the service's live settings can overrule.
    pub(crate) settings: ServerSettings,
}

/// How a server gets rid of connections, in a drain or for balance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shedding {
    /// It has no way to, so connections stay until they end or the server stops.
    Never,
    /// It asks the client or the application to end the connection, where one of them can be asked.
    Ask,
    /// It has the connection reset.
    Reset,
    /// It is not on the data path, and publishes how many should leave for listeners to move them.
    ThroughListeners,
}

impl Builder {
    pub(crate) fn new() -> Self {
        Self {
            service: None,
            protocol: Protocol::Framed,
            shedding: Shedding::Ask,
            is_stateless: false,
            stream_protocol: None,
            rebalances_streams: false,
            closes_port_when_out_of_service: false,
            upstream: None,
            is_checked: false,
            drain_delay: None,
            first_stage: Stage::Serving,
            predecessor: None,
            ha: false,
            ip: None,
            awaits_route: false,
            allowed: None,
            advertise: None,
            admin: None,
            zone: None,
            tls: None,
            peer_tls: None,
            key_idle_timeout: Duration::from_secs(30),
            max_handshakes: (MAX_HANDSHAKES.default)(),
            max_frame: (MAX_FRAME.default)(),
            max_buffered: (MAX_BUFFERED.default)(),
            max_hello: (MAX_HELLO.default)(),
            slow_start: (SLOW_START.default)(),
            settings: ServerSettings::default(),
        }
    }

    /// Registers the server under `service`. Without this it never talks to ZooKeeper, and only
    /// clients that are given its address find it.
    pub fn register(mut self, service: Service) -> Self {
        self.service = Some(service);
        self
    }

    /// How long a server whose clients send no hello goes on admitting them after a drain or a stop has made it
    /// unready, so that a balancer can notice first.
    ///
    /// By default that follows from how often [`Monitor::ready`](crate::Monitor::ready) is called: three of those
    /// periods and 2 s, but 8 s at least, and no time at all if it has not been called lately.
    pub fn drain_delay(mut self, delay: impl Into<Option<Duration>>) -> Self {
        self.drain_delay = delay.into().map(|delay| delay.min(Duration::from_hours(24)));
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
    /// without ZooKeeper, and every address when a host other than loopback is advertised.
    ///
    /// While there is no such route, the server accepts nothing, and its `local_addr` is on loopback.
    pub fn ip(mut self, ip: IpAddr) -> Self {
        self.ip = Some(ip);
        self
    }

    /// Admits only peers in these networks, and resets the connection of any other. Loopback is not implied.
    pub fn allow(mut self, networks: impl Into<Option<Networks>>) -> Self {
        self.allowed = networks.into();
        self
    }

    /// What clients should dial, where that is not what the server listens on.
    pub fn advertise(mut self, host: Host, port: Option<u16>) -> Self {
        self.advertise = Some((host, port));
        self
    }

    /// Publishes the address of the process's admin port in the record, so that tools can find its metrics. `address`
    /// is what that port is bound to. The application serves the port itself, such as from a
    /// [`Monitor`](crate::Monitor).
    pub fn admin(mut self, address: Option<SocketAddr>) -> Self {
        self.admin = address;
        self
    }

    /// Accepts only TLS connections, and says so in the server's record. Keep a clone to [reload](ServerTls::reload)
    /// it.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: impl Into<Option<ServerTls>>) -> Self {
        self.tls = tls.into();
        self
    }

    /// How a server that has [TLS](Self::tls) and [keys](crate::Server::keys) dials its peers, to hand keys over.
    #[cfg(feature = "tls")]
    pub fn peer_tls(mut self, tls: impl Into<Option<ClientTls>>) -> Self {
        self.peer_tls = tls.into();
        self
    }

    /// How long a [key](crate::Server::keys) is kept once it has no session. The default is 30 s, and the least 100 ms.
    pub fn key_idle_timeout(mut self, timeout: Duration) -> Self {
        self.key_idle_timeout = timeout.clamp(Duration::from_millis(100), YEAR);
        self
    }

    /// The exact cap on sessions. The process's limit on open files is always a cap too.
    pub fn max_connections(mut self, cap: impl Into<Option<NonZeroU32>>) -> Self {
        self.settings.max_connections = cap.into().unwrap_or_else(MAX_CONNECTIONS.default);
        self
    }

    /// The most requests that handlers run at once, over all sessions. Any further request is answered as overloaded,
    /// and does not run. The default is no limit.
    pub fn max_requests(mut self, limit: impl Into<Option<NonZeroU32>>) -> Self {
        self.settings.max_requests = limit.into();
        self
    }

    /// Capacity relative to the other servers: weight 2 draws twice the sessions. From 1, the default, to
    /// 65,535.
    pub fn weight(mut self, weight: NonZeroU32) -> Self {
        self.settings.weight = weight.min(MAX_WEIGHT);
        self
    }

    /// Raises the server's effective weight from a tenth to the whole over this time, so that its caches can warm up.
    pub fn slow_start(mut self, time: Duration) -> Self {
        self.slow_start = time;
        self
    }

    /// Whether the server moves the connections over its fair share to less loaded servers, as it does by
    /// default. It makes only the moves that lose nothing: a session moves once its handler has
    /// [left state with the client](crate::Session::leave_state), or if the server is [stateless](Self::stateless).
    pub fn rebalance(mut self, rebalance: bool) -> Self {
        self.settings.rebalance = rebalance;
        self
    }

    /// What the server keeps level with its peers. The default is [`Balance::Connections`].
    ///
    /// Under [`Balance::Work`], new connections go where there is room for work, and a server that has too much moves a
    /// few of those that may move. A server whose requests mostly fail is balanced by its count all the same.
    pub fn balance(mut self, balance: Balance) -> Self {
        self.settings.balance = balance;
        self
    }

    /// Says that a handler remembers nothing between requests that the next one would miss, so that any session
    /// may move for the sake of balance.
    pub fn stateless(mut self, stateless: bool) -> Self {
        self.is_stateless = stateless;
        self
    }

    /// The protocol that the streams of an [`Acceptor`](crate::Acceptor) or a forwarder speak. The server then
    /// rebalances and drains by asking clients to leave in that protocol, with no help from the application, and TLS
    /// offers the protocol by ALPN. A stream that turns out to speak another protocol is never moved.
    ///
    /// For balance, the server makes only the moves that lose nothing, unless [told
    /// otherwise](Self::rebalance_streams).
    pub fn stream_protocol(mut self, protocol: impl Into<Option<StreamProtocol>>) -> Self {
        self.stream_protocol = protocol.into();
        self
    }

    /// Consents to moves for balance that can lose something. Those are all moves of WebSocket and MQTT, whose
    /// subscriptions stay behind, and those of HTTP/2 clients that may fail a call.
    pub fn rebalance_streams(mut self, rebalance_streams: bool) -> Self {
        self.rebalances_streams = rebalance_streams;
        self
    }

    /// The most sessions that the server moves in a second, from 0.01 up. The default is 100.
    pub fn rebalance_rate(mut self, rate: f64) -> Self {
        self.settings.rebalance_rate = rate.max(*PACES.start());
        self
    }

    /// How far the server's load may be above the least loaded server's before it moves sessions, as a fraction of the
    /// fair load. The default is 0.01. A gap of two sessions never moves any.
    pub fn rebalance_tolerance(mut self, fraction: f64) -> Self {
        self.settings.rebalance_tolerance = fraction;
        self
    }

    /// A label for where the server runs, published in its record. While most of its sessions prefer this zone, the
    /// server levels its load only with the servers in the zone.
    pub fn zone(mut self, zone: impl Into<String>) -> Self {
        self.zone = Some(zone.into());
        self
    }

    /// The largest payload of a request, reply or push, from 1 KiB to 1 GiB. The default is 8 MiB.
    pub fn max_frame(mut self, bytes: usize) -> Self {
        self.max_frame = bytes.clamp(*SIZES.start(), *SIZES.end());
        self
    }

    /// The most bytes that all sessions may buffer together, beyond 32 KiB each. That covers requests that are
    /// incomplete or unanswered, and replies and pushes that clients have yet to read. The default is 256 MiB.
    ///
    /// Near the limit, large requests wait their turn while small ones go on, and a session that holds memory is ended
    /// if its client transfers under 64 KiB in 2 s. Replies can exceed the limit, since their size is not known
    /// beforehand. Requests then wait, though those of sessions with small replies wait only at twice the limit.
    pub fn max_buffered(mut self, bytes: usize) -> Self {
        self.max_buffered = bytes;
        self
    }

    /// The largest hello, from 8 KiB up so that a session's state fits. It limits credentials too. The default is 64
    /// KiB.
    pub fn max_hello(mut self, bytes: usize) -> Self {
        self.max_hello = bytes.max(MIN_HELLO);
        self
    }

    /// How long a connection has to send its hello, keep its seat and get its handler. The default is 5 s.
    pub fn hello_timeout(mut self, timeout: Duration) -> Self {
        self.settings.hello_timeout = timeout;
        self
    }

    /// The most connections that may be waiting to send their hello. To make room for another, the server closes the
    /// oldest one from the address that has the most. The default is 1,024.
    pub fn max_handshakes(mut self, limit: NonZeroU32) -> Self {
        self.max_handshakes = limit;
        self
    }

    /// How long the server may take to stop, and how long a handler gets to finish once its client has
    /// gone. The default is 10 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.settings.drain_timeout = timeout;
        self
    }
}
