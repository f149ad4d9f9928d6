//! A listener's connection, from its accept on.
//!
//! As a rule the first choice takes it, and so the event loop dials that itself. Anything more, be it a handshake,
//! a name to look up or a second try, is left to a search on the runtime.

use std::fmt::Display;
use std::io;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use mio::event::Event;
use mio::net::TcpStream;
use rustix::io::Errno;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use zklb_balance::StreamEvent;
use zklb_client::{Connector, Proposal, StreamGuard};
use zklb_log::access::{self, Arrival, Ending, Volume};
use zklb_net::{KeepaliveTrigger, canonical};
use zklb_protocols::Peer;
use zklb_server::Networks;
use zklb_wire::{Origin, Reason};

use crate::proxy_header;
use crate::relay::end::End;
use crate::relay::event_loop::{Context, Job, Next, Transferable};
use crate::relay::history::{History, LiveConnection};
use crate::relay::os::{acknowledge, socket_for};
use crate::relay::saved::SavedStream;
use crate::relay::settings::Relaying;
use crate::relay::{Guard, Relay};

/// What all the connections of a listener share.
pub(crate) struct Shared {
    pub(crate) connector: Connector,
    pub(crate) relaying: Relaying,
    pub(crate) proxy_protocol: bool,
    pub(crate) allowed: Option<Networks>,
    /// Bounded, since each pending connection holds a permit.
    pub(crate) searches: mpsc::UnboundedSender<PendingConnection>,
}

/// A listener that is dropped leaves ZooKeeper, though a monitor keeps its connector.
impl Drop for Shared {
    fn drop(&mut self) {
        self.connector.begin_close();
    }
}

/// A connection that has no server, and from which nothing has been read.
pub(crate) struct PendingConnection {
    end: End,
    attempt: Attempt,
    permit: OwnedSemaphorePermit,
}

/// A pending connection's line in the access log, which is written when this is dropped.
struct Attempt {
    shared: Arc<Shared>,
    arrival: Arrival,
    /// `None` once a relay has taken the line over.
    ending: Option<Ending>,
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if let Some(ending) = self.ending {
            let service = self.shared.connector.service();
            access::record(&access::Connection::unserved(service, self.arrival), ending);
        }
    }
}

pub(crate) struct ListenerGuard {
    pub(crate) stream: StreamGuard,
    /// An adopted stream has its descriptors already, whatever the budget says.
    pub(crate) _permit: Option<OwnedSemaphorePermit>,
}

impl Guard for ListenerGuard {
    fn cause_to_reset(&self) -> Option<Ending> {
        self.stream.is_cut().then_some(Ending::ServerDead)
    }

    fn route(&self) -> (&str, &dyn Display) {
        (self.stream.service(), self.stream.server().0)
    }

    fn count_bytes(&self, volume: Volume) {
        self.stream.count_bytes(volume);
    }

    fn keepalive_trigger(&self) -> KeepaliveTrigger {
        self.stream.keepalive_trigger()
    }

    fn note(&mut self, event: StreamEvent, at: Instant) {
        self.stream.note(event, at);
    }

    fn failed(&mut self, cause: io::ErrorKind) -> bool {
        self.stream.failed(cause)
    }

    fn save(&self) -> SavedStream {
        let (server, plain) = self.stream.server();
        SavedStream { server: server.to_string(), plain, ..SavedStream::default() }
    }
}

impl PendingConnection {
    pub(crate) fn new(
        shared: Arc<Shared>,
        (socket, peer): (TcpStream, SocketAddr),
        permit: OwnedSemaphorePermit,
    ) -> Self {
        // Nothing else drops a pending connection without saying why.
        let arrival = Arrival::now(canonical(peer));
        let ending = Some(Ending::DrainTimeout);
        Self { end: End::new(socket), attempt: Attempt { shared, arrival, ending }, permit }
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.attempt.shared
    }

    pub(crate) fn origin(&self) -> Origin {
        let source = self.attempt.arrival.client;
        let destination = self.end.socket.local_addr().map_or(source, canonical);
        Origin { source, destination, bound: false }
    }

    /// `preamble` goes to the server ahead of the client's bytes.
    pub(crate) fn join(
        self,
        preamble: Bytes,
        server: (End, Bytes),
        stream: StreamGuard,
    ) -> Relay<ListenerGuard> {
        let Self { end, mut attempt, permit } = self;
        attempt.ending = None;
        let history = History::new(attempt.arrival);
        let guard = ListenerGuard { stream, _permit: Some(permit) };
        Relay::new((end, preamble), server, history, attempt.shared.relaying, guard)
    }

    /// Itself if its client may connect. Any other is reset.
    pub(crate) fn vet(mut self) -> Option<Self> {
        let client = self.attempt.arrival.client;
        let allowed = self.shared().allowed.as_ref();
        if client.ip().is_loopback() || allowed.is_none_or(|allowed| allowed.admits(client)) {
            return Some(self);
        }
        self.attempt.ending = Some(Ending::Refused(Reason::Denied.name()));
        None
    }

    /// Closes it in order, since no server has taken it.
    pub(crate) fn give_up(mut self) {
        self.end.ends_in_order = true;
        self.attempt.ending = Some(Ending::NoServer);
    }

    /// Leaves it to a search on the runtime.
    fn search(mut self, cx: &Context<'_>) -> Next {
        self.end.unwatch(cx.registry);
        let _ = self.attempt.shared.clone().searches.send(self);
        Next::Done
    }
}

#[derive(Default)]
#[expect(clippy::large_enum_variant, reason = "nearly every connection is open")]
pub(crate) enum Connection {
    New(PendingConnection),
    Dialing(PendingConnection, End, Proposal),
    Open(Relay<ListenerGuard>),
    #[default]
    Gone,
}

impl Job for Connection {
    fn note(&mut self, peer: Peer, event: &Event) {
        match self {
            Self::Dialing(pending, ..) if peer == Peer::Client => pending.end.note(event),
            Self::Dialing(_, server, _) => server.note(event),
            Self::Open(relay) => relay.note(peer, event),
            Self::New(..) | Self::Gone => {}
        }
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Next {
        if let Self::Open(relay) = self {
            return relay.advance(cx);
        }
        match mem::take(self) {
            Self::New(pending) => self.begin(pending, cx),
            Self::Dialing(pending, mut server, proposal) => match server.check() {
                Ok(()) if server.writable => {
                    let shared = pending.shared();
                    let header = shared.proxy_protocol.then(|| {
                        let local = server.socket.local_addr();
                        let origin = local.is_ok().then(|| pending.origin());
                        let local = local.unwrap_or(proposal.address);
                        proxy_header::encode_across(origin, local, proposal.address)
                    });
                    let stream = shared.connector.connected(proposal);
                    let mut relay =
                        pending.join(header.unwrap_or_default(), (server, Bytes::new()), stream);
                    let next = relay.advance(cx);
                    acknowledge(&relay.ends.server.socket);
                    *self = Self::Open(relay);
                    next
                }
                Ok(()) if cx.now < proposal.deadline => self.wait(pending, server, proposal),
                outcome => {
                    pending.shared().connector.failed(proposal, outcome.err());
                    pending.search(cx)
                }
            },
            Self::Open(_) | Self::Gone => Next::Done,
        }
    }

    fn describe(&self) -> Option<LiveConnection> {
        if let Self::Open(relay) = self { relay.describe() } else { None }
    }

    fn set_ending(&mut self, ending: Ending) {
        if let Self::Open(relay) = self {
            relay.set_ending(ending);
        }
    }

    fn as_transferable(&mut self) -> Option<&mut dyn Transferable> {
        if let Self::Open(relay) = self { relay.as_transferable() } else { None }
    }
}

impl Connection {
    fn begin(&mut self, mut pending: PendingConnection, cx: &Context<'_>) -> Next {
        let Some(proposal) = pending.shared().connector.propose(pending.attempt.arrival.client)
        else {
            return pending.search(cx);
        };
        match pending.end.watch(Peer::Client, cx).and_then(|()| dial(proposal.address, cx)) {
            Ok(server) => self.wait(pending, server, proposal),
            Err(error) => {
                pending.shared().connector.failed(proposal, Some(error));
                pending.search(cx)
            }
        }
    }

    fn wait(&mut self, pending: PendingConnection, server: End, proposal: Proposal) -> Next {
        let deadline = proposal.deadline;
        *self = Self::Dialing(pending, server, proposal);
        Next::Wait(Some(deadline))
    }
}

fn dial(address: SocketAddr, cx: &Context<'_>) -> io::Result<End> {
    let socket = socket_for(address)?;
    socket.set_tcp_nodelay(true)?;
    match socket.connect(&address.into()) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
        _ => {}
    }
    let mut server = End::new(TcpStream::from_std(socket.into()));
    server.watch(Peer::Server, cx).map(|()| server)
}
