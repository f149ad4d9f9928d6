//! The two ends of a connection.

use std::ops::{Index, IndexMut};

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    /// The end that has opened the connection.
    Client,
    /// The program that the client talks to.
    Server,
}

impl Peer {
    /// The client, and then the server.
    pub const BOTH: [Self; 2] = [Self::Client, Self::Server];

    /// The peer at the other end.
    #[must_use]
    pub fn other(self) -> Self {
        match self {
            Self::Client => Self::Server,
            Self::Server => Self::Client,
        }
    }
}

/// One value for each end of a connection, which can be indexed by [`Peer`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerPeer<T> {
    /// The client's value.
    pub client: T,
    /// The server's value.
    pub server: T,
}

impl<T> PerPeer<T> {
    /// Borrows both values.
    pub fn both(&self) -> [&T; 2] {
        [&self.client, &self.server]
    }

    /// Borrows both values mutably.
    pub fn both_mut(&mut self) -> [&mut T; 2] {
        [&mut self.client, &mut self.server]
    }

    /// Borrows the value of `source`, and then that of the peer to which it sends.
    pub fn source_and_sink(&mut self, source: Peer) -> (&mut T, &mut T) {
        match source {
            Peer::Client => (&mut self.client, &mut self.server),
            Peer::Server => (&mut self.server, &mut self.client),
        }
    }
}

impl<T> Index<Peer> for PerPeer<T> {
    type Output = T;

    fn index(&self, peer: Peer) -> &T {
        match peer {
            Peer::Client => &self.client,
            Peer::Server => &self.server,
        }
    }
}

impl<T> IndexMut<Peer> for PerPeer<T> {
    fn index_mut(&mut self, peer: Peer) -> &mut T {
        self.source_and_sink(peer).0
    }
}
