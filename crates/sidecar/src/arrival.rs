//! A listener's connection, from its accept on.
//!
//! As a rule the first choice takes it, and so the pump dials that itself. Anything more, be it a handshake,
//! a name to look up or a second try, is left to a search on the runtime.

use std::io;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use mio::event::Event;
use mio::net::TcpStream;
use rustix::io::Errno;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use zklb_client::streams::{Dialer, Hold, Proposal};

use crate::end::End;
use crate::os::{acknowledge, socket_for};
use crate::pump::{Job, Next, Turn};
use crate::relay::{Relay, Tether};
use crate::relaying::Relaying;

/// What all the connections of a listener share.
pub(crate) struct Lobby {
    pub(crate) dialer: Dialer,
    pub(crate) relaying: Relaying,
    /// Bounded by the guests' places.
    pub(crate) searches: mpsc::UnboundedSender<Guest>,
}

/// A connection that has no server, and from which nothing has been read.
pub(crate) struct Guest {
    pub(crate) end: End,
    pub(crate) peer: SocketAddr,
    pub(crate) place: OwnedSemaphorePermit,
}

pub(crate) struct Placement {
    hold: Hold,
    _place: OwnedSemaphorePermit,
}

impl Tether for Placement {
    fn holds(&self) -> bool {
        !self.hold.is_severed()
    }
}

impl Guest {
    pub(crate) fn join(
        self,
        server: (End, Bytes),
        hold: Hold,
        settings: Relaying,
    ) -> Relay<Placement> {
        Relay::new(
            [(self.end, Bytes::new()), server],
            settings,
            Placement { hold, _place: self.place },
        )
    }
}

#[derive(Default)]
pub(crate) enum Arrival {
    New(Arc<Lobby>, Guest),
    Dialing(Arc<Lobby>, Guest, End, Proposal),
    Open(Relay<Placement>),
    #[default]
    Gone,
}

impl Job for Arrival {
    fn note(&mut self, side: usize, event: &Event) {
        match self {
            Self::Dialing(_, guest, server, _) => [&mut guest.end, server][side].note(event),
            Self::Open(relay) => relay.note(side, event),
            Self::New(..) | Self::Gone => {}
        }
    }

    fn advance(&mut self, turn: &mut Turn<'_>) -> Next {
        if let Self::Open(relay) = self {
            return relay.advance(turn);
        }
        match mem::take(self) {
            Self::New(lobby, guest) => self.begin(lobby, guest, turn),
            Self::Dialing(lobby, guest, mut server, proposal) => match server.check() {
                Ok(()) if server.writable => {
                    let hold = lobby.dialer.connected(proposal);
                    let mut relay = guest.join((server, Bytes::new()), hold, lobby.relaying);
                    let next = relay.advance(turn);
                    acknowledge(&relay.ends[1].socket);
                    *self = Self::Open(relay);
                    next
                }
                Ok(()) if turn.now < proposal.deadline => self.wait(lobby, guest, server, proposal),
                outcome => {
                    lobby.dialer.failed(proposal, outcome.err());
                    search(&lobby, guest, turn)
                }
            },
            Self::Open(_) | Self::Gone => Next::Done,
        }
    }
}

impl Arrival {
    fn begin(&mut self, lobby: Arc<Lobby>, mut guest: Guest, turn: &Turn<'_>) -> Next {
        let Some(proposal) = lobby.dialer.propose(guest.peer) else {
            return search(&lobby, guest, turn);
        };
        match guest.end.watch(0, turn).and_then(|()| dial(proposal.address, turn)) {
            Ok(server) => self.wait(lobby, guest, server, proposal),
            Err(error) => {
                lobby.dialer.failed(proposal, Some(error));
                search(&lobby, guest, turn)
            }
        }
    }

    fn wait(&mut self, lobby: Arc<Lobby>, guest: Guest, server: End, proposal: Proposal) -> Next {
        let deadline = proposal.deadline;
        *self = Self::Dialing(lobby, guest, server, proposal);
        Next::Wait(Some(deadline))
    }
}

fn dial(address: SocketAddr, turn: &Turn<'_>) -> io::Result<End> {
    let socket = socket_for(address)?;
    socket.set_tcp_nodelay(true)?;
    match socket.connect(&address.into()) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
        _ => {}
    }
    let mut server = End::new(TcpStream::from_std(socket.into()));
    server.watch(1, turn).map(|()| server)
}

fn search(lobby: &Lobby, mut guest: Guest, turn: &Turn<'_>) -> Next {
    guest.end.unwatch(turn);
    let _ = lobby.searches.send(guest);
    Next::Done
}
