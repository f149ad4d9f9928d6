//! Standing in front of a program: the checked pick and an exact cap, and then raw bytes.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use proxy_header::{ProxiedAddress, ProxyHeader};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;
use zklb_registry::Address;
use zklb_server::streams::{Front, Lease, Program, Room};
use zklb_server::{Builder, Monitor};
use zklb_tls::Transport;
use zklb_wire::Origin;

use crate::check::Check;
use crate::end::End;
use crate::error::Error;
use crate::locality::rule_out_loop;
use crate::probe::Prober;
use crate::pumps::{Inboxes, Pumps};
use crate::relay::{Relay, Tether};
use crate::relaying::Relaying;

/// A server that passes the streams of [`Listener`](crate::Listener)s on to a plain TCP program.
#[derive(Debug)]
pub struct Forwarder {
    front: Front,
    pumps: Pumps,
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
    relaying: Relaying,
}

impl Forwarder {
    /// The default settings, for the program that listens at `program`.
    pub fn builder(program: Address) -> ForwarderBuilder {
        let (check, relaying) = Default::default();
        ForwarderBuilder {
            program,
            check,
            proxy_protocol: false,
            rebalance_streams: false,
            relaying,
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
        let Self { front, pumps, settings } = self;
        let (check, findings) = (settings.check.clone(), front.findings());
        let prober =
            Prober::new(settings.program.clone(), settings.preamble(ProxyHeader::with_local()));
        tokio::select! {
            () = front.serve(Backend { settings, pumps: pumps.inboxes.clone() }, stop) => {}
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

    /// How it relays.
    pub fn relaying(self, relaying: Relaying) -> Self {
        Self { relaying, ..self }
    }

    /// Listens on `port`, or on a free one if it is 0, with the settings of `server`.
    pub async fn bind(self, server: Builder, port: u16) -> Result<Forwarder, Error> {
        let room = Room::for_streams(self.relaying.threads.get())?;
        let front = Front::bind(server, port, room, self.rebalance_streams).await?;
        rule_out_loop(front.0.local_addr(), &self.program)?;
        let pumps = Pumps::start(self.relaying.threads).map_err(Error::Threads)?;
        Ok(Forwarder { front, pumps, settings: self })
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

struct Backend {
    settings: ForwarderBuilder,
    pumps: Arc<Inboxes>,
}

impl Program for Backend {
    /// With what is to go ahead of the client's bytes.
    type Connection = (End, Bytes);

    async fn connect(&self, origin: Origin) -> io::Result<(End, Bytes)> {
        let socket = TcpStream::connect(self.settings.program.as_pair()).await?;
        socket.set_nodelay(true)?;
        let preamble = self.settings.preamble(ProxyHeader::with_address(in_one_family(origin)));
        Ok((End::from_tokio(Transport::Plain(socket))?, preamble))
    }

    async fn relay(
        &self,
        client: Transport,
        early: Bytes,
        (program, preamble): (End, Bytes),
        lease: Lease,
    ) {
        let Ok(client) = End::from_tokio(client) else { return };
        let (ends, (task, over)) = (
            [(client, [preamble, early].concat().into()), (program, Bytes::new())],
            oneshot::channel(),
        );
        let mut watch = Watch { over, pumps: &self.pumps };
        self.pumps.start(Relay::new(ends, self.settings.relaying, Leash { task, lease }));
        let _ = (&mut watch.over).await;
    }
}

/// Ties a relay to the task that admitted its stream. Each learns of the other's end from the channel.
struct Leash {
    task: oneshot::Sender<Infallible>,
    lease: Lease,
}

impl Tether for Leash {
    fn holds(&self) -> bool {
        !self.task.is_closed() && self.lease.holds()
    }
}

/// The task's end of the [`Leash`].
struct Watch<'a> {
    over: oneshot::Receiver<Infallible>,
    pumps: &'a Inboxes,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        if self.over.try_recv() == Err(TryRecvError::Empty) {
            self.over.close();
            self.pumps.review();
        }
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
