//! The frames and fields that peers may use once the handshake has shown that both know them.

use std::num::NonZeroU16;
use std::time::Duration;

use bytes::Bytes;

use crate::codec::FrameError;
use crate::frame::{Frame, Status};
use crate::metadata::Metadata;

/// The most bytes of credentials that a client can present.
pub const MAX_CREDENTIALS: usize = 16 * 1024;

/// All that can be said on a link. A [`Frame`] is what every release understands.
///
/// Frames are large, and copying them would be a sixth of the cost of a small request. So the frequent ones have
/// variants of their own, and the rest are boxed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Message {
    /// A hello, a seat or a welcome, with what its sender can do.
    Handshake(Box<Frame>, Terms),
    /// Who the client says that it is. It comes between a seat and its keep.
    Credentials(Bytes),
    /// Work for the handler. With no metadata it travels as a [`Frame::Request`].
    Request {
        /// The same on every retry.
        id: u64,
        /// How much longer the client will wait.
        timeout: Option<Duration>,
        /// What the application says about the request.
        metadata: Metadata,
        /// The application's bytes.
        payload: Bytes,
    },
    /// Nobody waits for the reply to this request any more. It is answered all the same.
    Cancel(u64),
    /// This request has begun, and will be answered after the goodbye that follows.
    Running(u64),
    /// As [`Frame::Reply`].
    Reply {
        /// The request's id.
        id: u64,
        /// How it ended.
        status: Status,
        /// The application's bytes, or a message.
        payload: Bytes,
    },
    /// As [`Frame::Push`].
    Push(Bytes),
    /// As [`Frame::Ping`].
    Ping,
    /// As [`Frame::Pong`].
    Pong,
    /// Any other frame.
    Frame(Box<Frame>),
}

/// What a peer says of itself in the handshake. The default is what a peer of the first release stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// One bit for each [`Feature`] that it has.
    pub(crate) features: u32,
    /// In a welcome: the session is concurrent, and this many requests may be unanswered.
    pub concurrency: Option<NonZeroU16>,
}

/// Something that a peer may lack. Its value is its bit on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// A client takes replies in any order, and after a goodbye.
    Concurrency = 1,
    /// A client takes a seat as the answer to a hello that asks for a session.
    SeatFirst = 2,
    /// A server takes [`Message::Cancel`].
    Cancel = 4,
    /// A server takes requests with metadata.
    Metadata = 8,
    /// A server takes [`Message::Credentials`].
    Credentials = 16,
    /// In a welcome: the handler may remember things, so that a move loses them unless the session has a state.
    Stateful = 32,
}

impl Terms {
    /// Those of this release's client.
    pub const CLIENT: Self = Self::with(Feature::Concurrency as u32 | Feature::SeatFirst as u32);
    /// Those of this release's server.
    pub const SERVER: Self =
        Self::with(Feature::Cancel as u32 | Feature::Metadata as u32 | Feature::Credentials as u32);

    const fn with(features: u32) -> Self {
        Self { features, concurrency: None }
    }

    /// Whether the peer has `feature`.
    pub fn has(self, feature: Feature) -> bool {
        self.features & feature as u32 != 0
    }

    /// These terms with `feature` too. Those that name no feature stay empty, since they are for a peer that knows none.
    #[must_use]
    pub fn and(self, feature: Feature) -> Self {
        if self.features == 0 {
            self
        } else {
            Self { features: self.features | feature as u32, ..self }
        }
    }

    /// What a server tells a client with these terms, if its handler can run `concurrency` requests at once. One
    /// that has named no feature is told nothing.
    #[must_use]
    pub fn answer(self, concurrency: Option<NonZeroU16>) -> Self {
        if self.features == 0 {
            return Self::default();
        }
        Self { concurrency: concurrency.filter(|_| self.has(Feature::Concurrency)), ..Self::SERVER }
    }
}

impl Message {
    /// Those that it carries, or else the default.
    pub fn terms(&self) -> Terms {
        if let Self::Handshake(_, terms) = self { *terms } else { Terms::default() }
    }
}

impl From<Frame> for Message {
    fn from(frame: Frame) -> Self {
        match frame {
            Frame::Hello(_) | Frame::Seat(_) | Frame::Welcome { .. } => {
                Self::Handshake(frame.into(), Terms::default())
            }
            Frame::Request { id, timeout, payload } => {
                Self::Request { id, timeout, metadata: Metadata::default(), payload }
            }
            Frame::Reply { id, status, payload } => Self::Reply { id, status, payload },
            Frame::Push(payload) => Self::Push(payload),
            Frame::Ping => Self::Ping,
            Frame::Pong => Self::Pong,
            frame => Self::Frame(frame.into()),
        }
    }
}

/// Reads a message as a peer with no features would.
impl TryFrom<Message> for Frame {
    type Error = FrameError;

    fn try_from(message: Message) -> Result<Self, FrameError> {
        match message {
            Message::Handshake(frame, _) | Message::Frame(frame) => Ok(*frame),
            Message::Reply { id, status, payload } => Ok(Self::Reply { id, status, payload }),
            Message::Push(payload) => Ok(Self::Push(payload)),
            Message::Ping => Ok(Self::Ping),
            Message::Pong => Ok(Self::Pong),
            Message::Request { id, timeout, metadata, payload } if metadata.is_empty() => {
                Ok(Self::Request { id, timeout, payload })
            }
            _ => Err(FrameError::Malformed("unknown kind")),
        }
    }
}
