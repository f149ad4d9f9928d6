//! A listener's connection, from its accept on.
//!
//! As a rule the first choice takes it, and so the event loop dials that itself. Anything more, be it a handshake,
//! a name to look up or a second try, is left to a search on the runtime.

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
use zklb_wire::Origin;
use zklb_zk::net::{Doubt, canonical};

use crate::proxy_header;
use crate::relay::end::End;
use crate::relay::event_loop::{Context, Job, Next, Transferable};
use crate::relay::os::{acknowledge, socket_for};
use crate::relay::saved::SavedStream;
use crate::relay::settings::Relaying;
use crate::relay::{Guard, Relay};

/// What all the connections of a listener share.
pub(crate) struct Shared {
    pub(crate) connector: Connector,
    pub(crate) relaying: Relaying,
    pub(crate) proxy_protocol: bool,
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
    pub(crate) end: End,
    pub(crate) peer: SocketAddr,
    pub(crate) permit: OwnedSemaphorePermit,
}

pub(crate) struct ListenerGuard {
    pub(crate) stream: StreamGuard,
    /// An adopted stream has its descriptors already, whatever the budget says.
    pub(crate) _permit: Option<OwnedSemaphorePermit>,
}

impl Guard for ListenerGuard {
    fn holds(&self) -> bool {
        !self.stream.is_cut()
    }

    fn doubt(&self) -> Doubt {
        self.stream.doubt()
    }

    fn note(&mut self, event: StreamEvent, at: Instant) {
        self.stream.note(event, at);
    }

    fn failed(&mut self, cause: io::ErrorKind) {
        self.stream.failed(cause);
    }

    fn save(&self) -> SavedStream {
        let (server, plain) = self.stream.server();
        SavedStream { server: server.to_string(), plain, ..SavedStream::default() }
    }
}

impl PendingConnection {
    pub(crate) fn origin(&self) -> Origin {
        let destination = self.end.socket.local_addr().map_or(self.peer, canonical);
        Origin { source: self.peer, destination, bound: false }
    }

    /// `preamble` goes to the server ahead of the client's bytes.
    pub(crate) fn join(
        self,
        preamble: Bytes,
        server: (End, Bytes),
        stream: StreamGuard,
        settings: Relaying,
    ) -> Relay<ListenerGuard> {
        Relay::new(
            [(self.end, preamble), server],
            settings,
            ListenerGuard { stream, _permit: Some(self.permit) },
        )
    }
}

#[derive(Default)]
pub(crate) enum Connection {
    New(Arc<Shared>, PendingConnection),
    Dialing(Arc<Shared>, PendingConnection, End, Proposal),
    Open(Relay<ListenerGuard>),
    #[default]
    Gone,
}

impl Job for Connection {
    fn note(&mut self, side: usize, event: &Event) {
        match self {
            Self::Dialing(_, pending, server, _) => [&mut pending.end, server][side].note(event),
            Self::Open(relay) => relay.note(side, event),
            Self::New(..) | Self::Gone => {}
        }
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Next {
        if let Self::Open(relay) = self {
            return relay.advance(cx);
        }
        match mem::take(self) {
            Self::New(shared, pending) => self.begin(shared, pending, cx),
            Self::Dialing(shared, pending, mut server, proposal) => match server.check() {
                Ok(()) if server.writable => {
                    let stream = shared.connector.connected(proposal);
                    let header =
                        shared.proxy_protocol.then(|| proxy_header::encode(Some(pending.origin())));
                    let mut relay = pending.join(
                        header.unwrap_or_default(),
                        (server, Bytes::new()),
                        stream,
                        shared.relaying,
                    );
                    let next = relay.advance(cx);
                    acknowledge(&relay.ends[1].socket);
                    *self = Self::Open(relay);
                    next
                }
                Ok(()) if cx.now < proposal.deadline => {
                    self.wait(shared, pending, server, proposal)
                }
                outcome => {
                    shared.connector.failed(proposal, outcome.err());
                    search(&shared, pending, cx)
                }
            },
            Self::Open(_) | Self::Gone => Next::Done,
        }
    }

    fn as_transferable(&mut self) -> Option<&mut dyn Transferable> {
        if let Self::Open(relay) = self { relay.as_transferable() } else { None }
    }
}

impl Connection {
    fn begin(
        &mut self,
        shared: Arc<Shared>,
        mut pending: PendingConnection,
        cx: &Context<'_>,
    ) -> Next {
        let Some(proposal) = shared.connector.propose(pending.peer) else {
            return search(&shared, pending, cx);
        };
        match pending.end.watch(0, cx).and_then(|()| dial(proposal.address, cx)) {
            Ok(server) => self.wait(shared, pending, server, proposal),
            Err(error) => {
                shared.connector.failed(proposal, Some(error));
                search(&shared, pending, cx)
            }
        }
    }

    fn wait(
        &mut self,
        shared: Arc<Shared>,
        pending: PendingConnection,
        server: End,
        proposal: Proposal,
    ) -> Next {
        let deadline = proposal.deadline;
        *self = Self::Dialing(shared, pending, server, proposal);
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
    server.watch(1, cx).map(|()| server)
}

fn search(shared: &Shared, mut pending: PendingConnection, cx: &Context<'_>) -> Next {
    pending.end.unwatch(cx.registry);
    let _ = shared.searches.send(pending);
    Next::Done
}
