//! Feature negotiation. A client names its features in the hello, and the server names its own in the seat and the
//! welcome. A client that names none, such as `examples/zklb_client.py`, is told of none and gets the basic protocol.

use std::num::NonZeroU16;

/// An optional part of the protocol. Its value is its bit on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// The client accepts replies in any order, and after a goodbye.
    Concurrency = 1,
    /// The client accepts a seat as the answer to a hello that asks for a session.
    SeatFirst = 2,
    /// The server accepts [`Frame::Cancel`](crate::Frame::Cancel).
    Cancel = 4,
    /// The server accepts requests with metadata.
    Metadata = 8,
    /// The server accepts [`Frame::Credentials`](crate::Frame::Credentials).
    Credentials = 16,
    /// Set in a welcome if the handler may remember things between requests. A move would lose them, unless the
    /// handler has left a state with the client.
    Stateful = 32,
    /// Set in a welcome if the server owns the session's key. On the wire, a hello has it if a key follows.
    Keyed = 64,
    /// The server can stream replies.
    Streams = 128,
    /// In a hello that only fetches the count, it asks a forwarder to keep the connection open for a later hello.
    Spare = 256,
    /// The bytes of a stream may follow its hello at once.
    EarlyData = 512,
    /// The client has chosen the server from a saved list, and knows no counts.
    Guess = 1024,
}

/// What a peer says that it supports. The default names no feature, and takes no bytes on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// One bit for each [`Feature`] that the peer has.
    pub(crate) features: u32,
    /// Set in a welcome if the session is concurrent. This many requests may then be unanswered at once.
    pub concurrency: Option<NonZeroU16>,
}

impl Capabilities {
    /// What zklb's client supports.
    pub const CLIENT: Self = Self::of(Feature::Concurrency as u32 | Feature::SeatFirst as u32);
    /// What zklb's server supports.
    pub const SERVER: Self =
        Self::of(Feature::Cancel as u32 | Feature::Metadata as u32 | Feature::Credentials as u32);

    const fn of(features: u32) -> Self {
        Self { features, concurrency: None }
    }

    /// Whether the peer has named `feature`.
    pub fn has(self, feature: Feature) -> bool {
        self.features & feature as u32 != 0
    }

    /// Adds `feature` to a server's [answer](Self::answer). An empty answer stays empty, because it is for a client
    /// that has named no feature.
    #[must_use]
    pub fn and(self, feature: Feature) -> Self {
        if self.features == 0 {
            self
        } else {
            Self { features: self.features | feature as u32, ..self }
        }
    }

    /// These capabilities, with `feature` or without it.
    #[must_use]
    pub fn with(self, feature: Feature, is_set: bool) -> Self {
        let others = self.features & !(feature as u32);
        Self { features: if is_set { others | feature as u32 } else { others }, ..self }
    }

    /// What a server tells a client with these capabilities, if its handler can run `concurrency` requests at once.
    /// The answer is empty if the client has named no feature.
    #[must_use]
    pub fn answer(self, concurrency: Option<NonZeroU16>) -> Self {
        if self.features == 0 {
            return Self::default();
        }
        Self { concurrency: concurrency.filter(|_| self.has(Feature::Concurrency)), ..Self::SERVER }
    }
}
