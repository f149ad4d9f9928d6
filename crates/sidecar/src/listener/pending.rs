//! A listener's connection that has no server yet.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use bytes::Bytes;
use mio::net::TcpStream;
use tokio::sync::mpsc;
use zklb_balance::StreamEvent;
use zklb_client::relay::{RelayConnector, StreamGuard};
use zklb_log::access::{self, Arrival, Ending, Volume};
use zklb_net::canonical;
use zklb_net::sys::Reservation;
use zklb_protocols::{Follower, Peer, StreamProtocol};
use zklb_server::Networks;
use zklb_wire::{Origin, Reason};

use crate::listener::database::Databases;
use crate::listener::guard::ListenerGuard;
use crate::listener::search::Search;
use crate::relay::Relay;
use crate::relay::end::End;
use crate::relay::history::History;
use crate::relay::settings::Relaying;

/// What all the connections of a listener share.
pub(crate) struct Shared {
    pub(crate) connector: RelayConnector,
    pub(crate) relaying: Relaying,
    pub(crate) protocol: Option<StreamProtocol>,
    /// Set if the protocol is a database's.
    pub(crate) databases: Option<Arc<Databases>>,
    /// Whether the user has consented to moves that can lose something.
    pub(crate) allows_loss: bool,
    /// Set once an adopted stream that has no follower has been warned of.
    pub(crate) has_seen_unfollowed: AtomicBool,
    pub(crate) proxy_protocol: bool,
    pub(crate) allowed: Option<Networks>,
    /// Bounded, since each search holds its connection's reservation.
    pub(crate) searches: mpsc::UnboundedSender<Search>,
}

/// A listener that is dropped leaves ZooKeeper, though a monitor keeps its connector.
impl Drop for Shared {
    fn drop(&mut self) {
        self.connector.begin_close();
    }
}

/// What a stream begins with, in the direction of its server.
pub(crate) enum FirstBytes {
    /// A header of the listener's own, which may be empty.
    Preamble(Bytes),
    /// Bytes that have been read from the client, and have yet to be sent.
    Unsent(Bytes),
    /// Bytes of the client that have gone ahead of the forwarder's welcome.
    Sent(Bytes),
}

/// A connection that has no server.
pub(crate) struct PendingConnection {
    pub(crate) end: End,
    attempt: Attempt,
    reservation: Reservation,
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

impl PendingConnection {
    pub(crate) fn new(
        shared: Arc<Shared>,
        (socket, peer): (TcpStream, SocketAddr),
        reservation: Reservation,
    ) -> Self {
        // Nothing else drops a pending connection without saying why.
        let arrival = Arrival::now(canonical(peer));
        let ending = Some(Ending::DrainTimeout);
        Self { end: End::new(socket), attempt: Attempt { shared, arrival, ending }, reservation }
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.attempt.shared
    }

    pub(crate) fn origin(&self) -> Origin {
        origin_of(&self.end, self.client())
    }

    pub(crate) fn client(&self) -> SocketAddr {
        self.attempt.arrival.client
    }

    /// Joins the client to `server`, which comes with the bytes that have been read from it.
    pub(crate) fn join(
        self,
        first: FirstBytes,
        server: (End, Bytes),
        mut stream: StreamGuard,
    ) -> Relay<ListenerGuard> {
        let Self { end, mut attempt, reservation } = self;
        attempt.ending = None;
        let history = History::new(attempt.arrival);
        let shared = attempt.shared.clone();
        if let Some(follower) = shared.protocol.and_then(|it| Follower::new(it, Instant::now())) {
            stream.follow(follower, false);
        }
        let mut guard = ListenerGuard::new(stream, shared, reservation);
        let (read, unsent) = match first {
            FirstBytes::Preamble(header) => (Bytes::new(), header),
            FirstBytes::Unsent(bytes) => (bytes.clone(), bytes),
            FirstBytes::Sent(bytes) => (bytes, Bytes::new()),
        };
        if !read.is_empty() {
            guard.show_follower(Peer::Client, &read);
        }
        if !read.is_empty() && !unsent.is_empty() {
            guard.stream.note(StreamEvent::Sent, Instant::now());
        }
        guard.show_follower(Peer::Server, &server.1);
        let mut relay = Relay::new((end, unsent), server, history, attempt.shared.relaying, guard);
        relay.count_bytes(Volume::incoming(read.len()), history.active_at);
        relay
    }

    /// Returns the connection if its client is allowed, and otherwise resets it.
    pub(crate) fn if_allowed(mut self) -> Option<Self> {
        let client = self.attempt.arrival.client;
        let allowed = self.shared().allowed.as_ref();
        if client.ip().is_loopback() || allowed.is_none_or(|allowed| allowed.admits(client)) {
            return Some(self);
        }
        self.attempt.ending = Some(Ending::Refused(Reason::Denied.name()));
        None
    }

    /// Closes it in order, since no server is to have it.
    pub(crate) fn close(mut self, ending: Ending) {
        self.end.ends_in_order = true;
        self.attempt.ending = Some(ending);
    }

    pub(crate) fn reset(mut self, ending: Ending) {
        self.attempt.ending = Some(ending);
    }
}

/// The addresses of the connection that `client` has made to the socket of `end`.
pub(crate) fn origin_of(end: &End, client: SocketAddr) -> Origin {
    let destination = end.socket.local_addr().map_or(client, canonical);
    Origin { source: client, destination, bound: false }
}
