//! Standing in front of a program: the checked pick and an exact cap, and then raw bytes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::oneshot;
use zklb_balance::StreamEvent;
use zklb_registry::Address;
use zklb_server::{
    Acceptor, BindError, Builder, Forwarded, Forwarding, HealthReport, Monitor, Stream, StreamGuard,
};
use zklb_wire::{Follower, Origin};
use zklb_zk::net::{Doubt, SharedDoubt};
use zklb_zk::sys::{DescriptorBudget, Transport};

use crate::error::Error;
use crate::health::Check;
use crate::health::probe::Prober;
use crate::locality::rule_out_loop;
use crate::proxy_header;
use crate::relay::end::End;
use crate::relay::settings::Relaying;
use crate::relay::threads::RelayThreads;
use crate::relay::{Guard, Relay};

/// A server that passes the streams of [`Listener`](crate::Listener)s, or of any client, on to a plain TCP program.
///
/// With a [`stream_protocol`](Builder::stream_protocol) in its settings, it rebalances and drains by asking clients
/// to leave in that protocol.
#[derive(Debug)]
pub struct Forwarder {
    acceptor: Acceptor,
    health: HealthReport,
    threads: RelayThreads,
    settings: ForwarderBuilder,
}

/// The settings of a [`Forwarder`] that a framed server does not have.
#[derive(Clone, Debug)]
#[must_use]
pub struct ForwarderBuilder {
    forwarding: Forwarding,
    check: Check,
    proxy_protocol: bool,
    relaying: Relaying,
}

impl Forwarder {
    /// The default settings, for the program that listens at `program`.
    pub fn builder(program: Address) -> ForwarderBuilder {
        let (check, relaying) = Default::default();
        let forwarding =
            Forwarding { program, is_plain: false, accepts_proxy: false, resets: false };
        ForwarderBuilder { forwarding, check, proxy_protocol: false, relaying }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.acceptor.local_addr()
    }

    /// Its metrics and readiness, in which a stream is a session.
    pub fn monitor(&self) -> Monitor {
        self.acceptor.monitor()
    }

    /// Is registered and admits while the program is up, until `stop` completes. It then waits for its
    /// streams until the drain timeout, and resets those that are left.
    pub async fn serve(self, stop: impl Future<Output = ()>) {
        let Self { mut acceptor, health, threads, settings } = self;
        let prober = Prober::new(settings.forwarding.program.clone(), settings.preamble(None));
        let (stopping, stopped) = oneshot::channel::<()>();
        acceptor.stop_on(async { _ = stopped.await });
        let stop = async {
            stop.await;
            drop(stopping);
        };
        let (review, doubt) = (Waker::from(threads.inboxes.clone()), Arc::<SharedDoubt>::default());
        let report = |found, new_doubt| {
            health.set(found);
            if doubt.set(new_doubt) {
                review.wake_by_ref();
            }
        };
        let relay_all = async {
            while let Some(stream) = acceptor.accept().await {
                if let Some(relay) = settings.relay(stream, &review, &doubt) {
                    threads.inboxes.start(relay);
                }
            }
        };
        tokio::select! {
            _ = async { tokio::join!(stop, relay_all) } => {}
            never = settings.check.keep(&prober, report) => match never {},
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
    /// drain. This is for protocols whose clients reconnect, and has no effect with a
    /// [`stream_protocol`](Builder::stream_protocol).
    pub fn rebalance_streams(mut self, rebalance_streams: bool) -> Self {
        self.forwarding.resets = rebalance_streams;
        self
    }

    /// Takes any TCP client, with no listener, as from behind another balancer. Its port is closed while it drains,
    /// stands by or has no program, so that such a balancer tries another.
    pub fn plain(mut self, plain: bool) -> Self {
        self.forwarding.is_plain = plain;
        self
    }

    /// Has a [plain](Self::plain) forwarder require a PROXY header of either version on each connection. It takes the
    /// sender's word for the addresses.
    pub fn accept_proxy(mut self, accept_proxy: bool) -> Self {
        self.forwarding.accepts_proxy = accept_proxy;
        self
    }

    /// How it relays.
    pub fn relaying(self, relaying: Relaying) -> Self {
        Self { relaying, ..self }
    }

    /// Listens on `port`, or on a free one if it is 0, with the settings of `server`.
    pub async fn bind(self, server: Builder, port: u16) -> Result<Forwarder, Error> {
        let budget = DescriptorBudget::for_relay(self.relaying.threads.get())
            .map_err(BindError::Descriptors)?;
        let (acceptor, health) =
            Acceptor::forwarding(server, (port, budget), self.forwarding.clone()).await?;
        rule_out_loop(acceptor.local_addr(), &self.forwarding.program)?;
        let threads = RelayThreads::start(self.relaying.threads).map_err(Error::Threads)?;
        Ok(Forwarder { acceptor, health, threads, settings: self })
    }

    /// Joins a stream to its connection to the program. `review` is woken when the stream must end.
    fn relay(
        &self,
        stream: Stream,
        review: &Waker,
        doubt: &Arc<SharedDoubt>,
    ) -> Option<Relay<ForwarderGuard>> {
        let (mut guard, client, forwarded) = stream.into_parts()?;
        let Forwarded { origin, early, program } = *forwarded;
        guard.watch(review);
        guard.with_follower(Instant::now(), |follower| follower.map(|it| it.follow_client(&early)));
        let preamble = self.preamble(Some(origin));
        let (client, program) =
            (End::from_tokio(client).ok()?, End::from_tokio(Transport::Plain(program)).ok()?);
        let ends = [(client, [preamble, early].concat().into()), (program, Bytes::new())];
        Some(Relay::new(
            ends,
            self.relaying,
            ForwarderGuard { stream: guard, doubt: doubt.clone() },
        ))
    }

    /// What goes to the program ahead of a connection's own bytes.
    fn preamble(&self, origin: Option<Origin>) -> Bytes {
        if self.proxy_protocol { proxy_header::encode(origin) } else { Bytes::new() }
    }
}

struct ForwarderGuard {
    stream: StreamGuard,
    doubt: Arc<SharedDoubt>,
}

impl Guard for ForwarderGuard {
    fn holds(&self) -> bool {
        !self.stream.is_cut() && !self.stream.is_to_be_reset()
    }

    fn doubt(&self) -> Doubt {
        self.doubt.get()
    }

    fn note(&mut self, _: StreamEvent, at: Instant) {
        self.stream.note_activity(at);
    }

    fn with_follower<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce(Option<&mut Follower>) -> T,
    ) -> T {
        self.stream.with_follower(now, work)
    }
}
