//! Standing in front of a program: the checked pick and an exact cap, and then raw bytes.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use proxy_header::{ProxiedAddress, ProxyHeader};
use tokio::net::TcpStream;
use zklb_registry::Address;
use zklb_server::streams::{Front, Program};
use zklb_server::{Builder, Monitor};
use zklb_wire::Origin;

use crate::check::Check;
use crate::error::Error;
use crate::locality::rule_out_loop;
use crate::probe::Prober;
use crate::relay::{End, KEEPALIVE, relay};

/// A server that passes the streams of [`Listener`](crate::Listener)s on to a plain TCP program.
#[derive(Debug)]
pub struct Forwarder {
    front: Front,
    settings: ForwarderBuilder,
}

/// The settings of a [`Forwarder`] that a framed server does not have.
#[derive(Clone, Debug)]
#[must_use]
pub struct ForwarderBuilder {
    program: Address,
    check: Check,
    proxy_protocol: bool,
    rebalance_streams: bool,
    keepalive: Option<Duration>,
}

impl Forwarder {
    /// The default settings, for the program that listens at `program`.
    pub fn builder(program: Address) -> ForwarderBuilder {
        let (check, keepalive) = (Check::default(), Some(KEEPALIVE));
        ForwarderBuilder {
            program,
            check,
            proxy_protocol: false,
            rebalance_streams: false,
            keepalive,
        }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.front.0.local_addr()
    }

    /// Its metrics and readiness, in which a stream is a session.
    pub fn monitor(&self) -> Monitor {
        self.front.0.monitor()
    }

    /// Is registered and admits while the program is up, until `stop` completes. It then waits for its
    /// streams until the drain timeout, and resets those that are left.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let Self { front, settings } = self;
        let (check, findings) = (settings.check.clone(), front.findings());
        let prober =
            Prober::new(settings.program.clone(), settings.preamble(ProxyHeader::with_local()));
        tokio::select! {
            () = front.serve(Backend(settings), stop) => {}
            never = check.keep(&prober, &findings) => match never {},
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

    /// Resets streams wherever a framed server would move sessions: those over its share, and all in a
    /// drain. This is for protocols whose clients reconnect.
    pub fn rebalance_streams(self, rebalance_streams: bool) -> Self {
        Self { rebalance_streams, ..self }
    }

    /// How long a stream is silent before TCP keepalive checks its peers, which have as long again to
    /// answer. The default is 30 s.
    pub fn keepalive(self, idle: impl Into<Option<Duration>>) -> Self {
        Self { keepalive: idle.into(), ..self }
    }

    /// Listens on `port`, or on a free one if it is 0, with the settings of `server`.
    pub async fn bind(self, server: Builder, port: u16) -> Result<Forwarder, Error> {
        let front = Front::bind(server, port, self.rebalance_streams).await?;
        rule_out_loop(front.0.local_addr(), &self.program)?;
        Ok(Forwarder { front, settings: self })
    }

    fn preamble(&self, header: ProxyHeader<'_>) -> Bytes {
        let mut bytes = Vec::new();
        if self.proxy_protocol {
            // Only addresses of two families fail to be encoded.
            let _ = header.encode_v2(&mut bytes);
        }
        bytes.into()
    }
}

struct Backend(ForwarderBuilder);

impl Program for Backend {
    type Connection = End;

    async fn connect(&self, origin: Origin) -> io::Result<End> {
        let socket = TcpStream::connect(self.0.program.as_pair()).await?;
        socket.set_nodelay(true)?;
        Ok(End { socket, first: self.0.preamble(ProxyHeader::with_address(in_one_family(origin))) })
    }

    fn relay(&self, client: TcpStream, early: Bytes, mut program: End) -> impl Future<Output = ()> {
        if !early.is_empty() {
            program.first = [program.first, early].concat().into();
        }
        relay(End { socket: client, first: Bytes::new() }, program, self.0.keepalive)
    }
}

fn in_one_family(Origin { source, destination, .. }: Origin) -> ProxiedAddress {
    let widen = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) if source.is_ipv6() || destination.is_ipv6() => {
            (ip.to_ipv6_mapped(), address.port()).into()
        }
        _ => address,
    };
    ProxiedAddress::stream(widen(source), widen(destination))
}
