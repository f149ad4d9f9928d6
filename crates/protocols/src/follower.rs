//! Driving a protocol over the bytes of one connection.

use std::time::{Duration, Instant};

use crate::dialect::{Dialect, Insertion, Phase};
use crate::http2::Http2;
use crate::mqtt::Mqtt;
use crate::timing::{Request, Timing, Urgency};
use crate::websocket::WebSocket;
use crate::{Peer, Readiness, Requests, StreamProtocol, WorkUnit};

/// How long a client that has had its last goodbye may stay silent without hanging up.
const TIME_TO_HANG_UP: Duration = Duration::from_secs(5);
/// How long a client's socket is kept after its connection has been [closed](Follower::closes_at), since the client
/// may only be slow to read.
pub const LINGERING_CLOSE: Duration = Duration::from_secs(120);

/// Follows both directions of one connection. It keeps no message, and changes nothing until its client is to leave.
#[derive(Clone, Debug)]
pub struct Follower {
    pub(crate) protocol: Protocol,
    pub(crate) timing: Timing,
    /// Set until either peer has sent a byte.
    pub(crate) is_unused: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Protocol {
    Http2(Http2),
    WebSocket(WebSocket),
    Mqtt(Mqtt),
}

impl Protocol {
    pub(crate) fn stream_protocol(&self) -> StreamProtocol {
        match self {
            Self::Http2(_) => StreamProtocol::Http2,
            Self::WebSocket(_) => StreamProtocol::WebSocket,
            Self::Mqtt(_) => StreamProtocol::Mqtt,
        }
    }

    fn dialect(&self) -> &dyn Dialect {
        match self {
            Self::Http2(it) => it,
            Self::WebSocket(it) => it,
            Self::Mqtt(it) => it,
        }
    }

    fn dialect_mut(&mut self) -> &mut dyn Dialect {
        match self {
            Self::Http2(it) => it,
            Self::WebSocket(it) => it,
            Self::Mqtt(it) => it,
        }
    }
}

/// Consecutive bytes that are all sent on, or all dropped.
struct Run {
    length: usize,
    is_dropped: bool,
    has_insertion_after: bool,
}

impl Follower {
    /// A follower for a connection on which nothing has passed yet. `None` for the protocol of a database.
    pub fn new(protocol: StreamProtocol, now: Instant) -> Option<Self> {
        let protocol = match protocol {
            StreamProtocol::Grpc | StreamProtocol::Http2 => Protocol::Http2(Http2::default()),
            StreamProtocol::WebSocket => Protocol::WebSocket(WebSocket::default()),
            StreamProtocol::Mqtt => Protocol::Mqtt(Mqtt::default()),
            StreamProtocol::Postgres | StreamProtocol::Redis => return None,
        };
        Some(Self { protocol, timing: Timing::new(now), is_unused: true })
    }

    /// How far the connection has come.
    pub fn phase(&self) -> Phase {
        self.protocol.dialect().phase()
    }

    /// What a move would cost the client at present.
    pub fn readiness(&self) -> Readiness {
        match self.phase() {
            Phase::Open => self.protocol.dialect().readiness(),
            _ if self.is_unused => Readiness::Switchable,
            _ => Readiness::Unable,
        }
    }

    /// What it can measure of its connection.
    pub fn work_unit(&self) -> WorkUnit {
        WorkUnit::of(Some(self.protocol.stream_protocol()))
    }

    /// The requests that have been answered since the last call, if its protocol shows them.
    pub(crate) fn take_requests(&mut self) -> Requests {
        match &mut self.protocol {
            Protocol::Http2(it) => std::mem::take(&mut it.calls.answered),
            _ => Requests::default(),
        }
    }

    /// Whether it will never change a byte again, so that the bytes may bypass it.
    pub fn is_retired(&self) -> bool {
        matches!(self.phase(), Phase::Passing | Phase::Foreign)
    }

    /// Says whether the client is to leave, and at what cost. A move that has begun goes on regardless.
    pub fn set_request(&mut self, urgency: Option<Urgency>, now: Instant) {
        let since = self.timing.request.map_or(now, |request| request.since);
        self.timing.request = urgency.map(|urgency| Request { urgency, since });
    }

    /// Whether the requested move is to be made now, by putting another server under the client's connection. The
    /// caller passes no more bytes until it has done so, and then withdraws the request. A caller that has only one
    /// server ignores this, and the client is asked to reconnect once that is possible.
    pub fn is_switch_due(&self) -> bool {
        self.timing.request.is_some() && self.readiness() == Readiness::Switchable
    }

    /// Passes the next `bytes` from `source` to the other peer, and returns how many it has consumed. Call it with no
    /// bytes when an [insertion is due](Self::insertion_due_at).
    ///
    /// `send` is given some of the bytes and what is to follow them, and returns how many of the bytes it takes. By
    /// taking them all it takes the insertion too, which must reach the peer before anything that it is given later.
    /// If it always takes all, then all of `bytes` are consumed.
    pub fn pass(
        &mut self,
        source: Peer,
        bytes: &[u8],
        now: Instant,
        mut send: impl FnMut(&[u8], Insertion) -> usize,
    ) -> usize {
        self.timing.now = now;
        self.is_unused &= bytes.is_empty();
        // What a server sends after the last goodbye goes nowhere, and must not keep the connection open.
        if !bytes.is_empty() && (source == Peer::Client || self.phase() != Phase::Closed) {
            self.timing.active_at = now;
        }
        let mut consumed = 0;
        loop {
            let run = self.next_run(source, &bytes[consumed..]);
            let read = &bytes[consumed..][..run.length];
            let sent = if run.is_dropped { &[] } else { read };
            let mut after = run.has_insertion_after.then(|| self.clone());
            let insertion = after.as_mut().map(|after| after.insert_after(source, read));
            let taken = match insertion {
                None if sent.is_empty() => 0,
                insertion => send(sent, insertion.unwrap_or_default()),
            };
            if taken < sent.len() {
                self.read(source, &sent[..taken]);
                return consumed + taken;
            }
            consumed += read.len();
            match after {
                Some(after) => *self = after,
                None => self.read(source, read),
            }
            if consumed == bytes.len() {
                return consumed;
            }
        }
    }

    /// The time from which the follower has something to insert among the bytes from `source`, unless more of those
    /// come first.
    pub fn insertion_due_at(&self, source: Peer) -> Option<Instant> {
        self.protocol.dialect().insertion_due_at(source, &self.timing)
    }

    /// When the connection is to be closed in order, because its client has had the last goodbye and has not hung up.
    /// Nothing is under way on it by then.
    pub fn closes_at(&self) -> Option<Instant> {
        let Timing { active_at, inserted_at, .. } = self.timing;
        (self.phase() == Phase::Closed).then(|| active_at.max(inserted_at) + TIME_TO_HANG_UP)
    }

    /// What is left of the payload that `source` is sending, if that need not be read. A move looks for the last place
    /// for its goodbye, and so must see all.
    pub(crate) fn opaque_payload(&mut self, source: Peer) -> Option<&mut u64> {
        let is_undisturbed = self.phase() == Phase::Open && self.timing.request.is_none();
        let cursor =
            self.protocol.dialect_mut().opaque_cursor(source).filter(|_| is_undisturbed)?;
        Some(&mut cursor.payload_left)
    }

    fn read(&mut self, source: Peer, bytes: &[u8]) {
        self.protocol.dialect_mut().read_all(source, bytes, &self.timing);
    }

    fn insert_after(&mut self, source: Peer, bytes: &[u8]) -> Insertion {
        self.read(source, bytes);
        self.timing.inserted_at = self.timing.now;
        self.protocol.dialect_mut().insert(source)
    }

    /// Looks ahead in a copy of the state. An insertion goes at the last place where it can, so that messages which
    /// have already arrived are not lost behind a goodbye.
    fn next_run(&self, source: Peer, bytes: &[u8]) -> Run {
        let timing = &self.timing;
        if timing.request.is_none() && !matches!(self.phase(), Phase::Finishing | Phase::Closed) {
            return Run { length: bytes.len(), is_dropped: false, has_insertion_after: false };
        }
        let mut copy = self.protocol.clone();
        let ahead = copy.dialect_mut();
        let is_dropped = bytes.first().is_some_and(|next| ahead.drops(source, *next, timing));
        let mut length = 0;
        let mut insertion_at = None;
        loop {
            if ahead.insertion_due_at(source, timing).is_some_and(|at| at <= timing.now) {
                insertion_at = Some(length);
            }
            match &bytes[length..] {
                rest @ [next, ..] if ahead.drops(source, *next, timing) == is_dropped => {
                    length += ahead.advance(source, rest, timing);
                }
                _ => break,
            }
        }
        // A peer that is ending the connection itself is left to do so.
        let insertion_at = insertion_at.filter(|_| ahead.is_following());
        Run {
            length: insertion_at.unwrap_or(length),
            is_dropped,
            has_insertion_after: insertion_at.is_some(),
        }
    }
}

#[cfg(test)]
mod tests;
