//! A listener's accepting, which shares its connections out among the pumps.

use std::io::ErrorKind;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use mio::Interest;
use mio::event::Event;
use mio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use zklb_log::warn;

use crate::arrival::{Arrival, Guest, Lobby};
use crate::end::End;
use crate::pump::{Job, Next, Turn};

/// The pause while there are no descriptors to be had.
const PAUSE: Duration = Duration::from_millis(50);
/// After this many, the thread's other jobs have their turn.
const BATCH: usize = 64;

pub(crate) struct Door {
    socket: TcpListener,
    lobby: Arc<Lobby>,
    places: Arc<Semaphore>,
    /// Its sender learns from its dropping that the socket is closed.
    is_open: watch::Receiver<bool>,
    is_watched: bool,
    is_failing: bool,
}

impl Door {
    pub(crate) fn new(
        socket: std::net::TcpListener,
        lobby: Arc<Lobby>,
        places: Arc<Semaphore>,
        is_open: watch::Receiver<bool>,
    ) -> Self {
        let socket = TcpListener::from_std(socket);
        Self { socket, lobby, places, is_open, is_watched: false, is_failing: false }
    }

    /// Lets some in, and returns whether more may be waiting.
    fn admit(&mut self, turn: &mut Turn<'_>) -> std::io::Result<bool> {
        if !self.is_watched {
            turn.registry.register(&mut self.socket, turn.token(0), Interest::READABLE)?;
            self.is_watched = true;
        }
        for _ in 0..BATCH {
            let no_room =
                |_| std::io::Error::other("the limit on open files allows no more streams");
            let place = self.places.clone().try_acquire_owned().map_err(no_room)?;
            let (socket, peer) = match self.socket.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                accepted => accepted?,
            };
            let guest = Guest { end: End::new(socket), peer, place };
            turn.start(Box::new(Arrival::New(self.lobby.clone(), guest)));
        }
        Ok(true)
    }
}

impl Job for Door {
    fn note(&mut self, _: usize, _: &Event) {}

    fn advance(&mut self, turn: &mut Turn<'_>) -> Next {
        if !*self.is_open.borrow() {
            return Next::Done;
        }
        match self.admit(turn) {
            Ok(true) => Next::Again,
            Ok(false) => {
                self.is_failing = false;
                Next::Wait(None)
            }
            Err(error) => {
                if !mem::replace(&mut self.is_failing, true) {
                    warn!("cannot accept connections for now: {error}");
                }
                Next::Wait(Some(turn.now + PAUSE))
            }
        }
    }
}
