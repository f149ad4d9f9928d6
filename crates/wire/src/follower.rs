//! Asking a stock client to leave, in its own protocol.
//!
//! A [`Follower`] sees the bytes on their way to the client, and in HTTP/2 the client's too. It knows only where
//! their frames end, keeps no message and changes no byte. Once asked, it finds the next place at which the protocol's own request to
//! reconnect can be put in. No I/O, and the time is passed in.

mod framing;
mod http2;
mod mqtt;
mod websocket;

use std::fmt;
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::framing::{Framing, Verdict};
use self::http2::Http2;
use self::mqtt::Mqtt;
use self::websocket::WebSocket;

/// Messages that cross the request can be lost, so it waits until nothing has passed for this long.
const QUIET: Duration = Duration::from_millis(50);
/// A connection that is never so quiet is asked after this long all the same.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long an HTTP/2 client has to hear of the request, and to hang up by itself.
const GRACE: Duration = Duration::from_secs(1);

/// A protocol whose stock clients can be asked to reconnect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StreamProtocol {
    /// As [`Self::Http2`], but TLS offers only `h2`.
    Grpc,
    /// By a GOAWAY, after which the client finishes its calls. The client must begin with HTTP/2, not upgrade to it.
    Http2,
    /// By a close frame with the code 1012, "service restart". Plain HTTP passes, and is not moved.
    WebSocket,
    /// By a DISCONNECT with the reason 0x9C, "use another server", or before version 5 by an orderly close.
    Mqtt,
}

impl StreamProtocol {
    /// Its names in TLS's negotiation of protocols, the preferred one first.
    // For `zklb-server`, which ends TLS.
    #[doc(hidden)]
    pub fn alpn(self) -> &'static [&'static str] {
        match self {
            Self::Grpc => &["h2"],
            Self::Http2 => &["h2", "http/1.1"],
            Self::WebSocket => &["http/1.1"],
            Self::Mqtt => &["mqtt"],
        }
    }
}

impl fmt::Display for StreamProtocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Grpc => "gRPC",
            Self::Http2 => "HTTP/2",
            Self::WebSocket => "WebSocket",
            Self::Mqtt => "MQTT",
        })
    }
}

/// What is known of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
pub enum Phase {
    /// The server has yet to show that it speaks the protocol.
    Opening,
    /// Its client can be asked to leave.
    Open,
    /// Its client has been asked, and the connection is to end once its calls have.
    Finishing,
    /// It is not to be asked: the server is ending it, or it is plain HTTP on a WebSocket's port.
    Passing,
    /// Its bytes are not those of the protocol.
    Foreign,
    /// Its client has been told that nothing more will come, so the server's further bytes must be dropped.
    Closed,
}

/// What to send to a client in order to ask it to leave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Departure {
    /// These bytes.
    pub bytes: Bytes,
    /// And then the end of the output.
    pub ends_output: bool,
}

/// Follows one connection.
///
/// Its saved form is part of the hand-over format, so the names of its parts are fixed. That form has no times: one
/// that is read back must be [asked](Self::ask) again.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Follower {
    dialect: Dialect,
    phase: Phase,
    /// The bytes that are left of the frame's payload.
    skip: u64,
    /// When it was asked, and then when the request went out.
    #[cfg_attr(feature = "serde", serde(skip))]
    asked_at: Option<Instant>,
    #[cfg_attr(feature = "serde", serde(skip))]
    active_at: Option<Instant>,
}

#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
enum Dialect {
    Http2(Http2),
    WebSocket(WebSocket),
    Mqtt(Mqtt),
}

impl Dialect {
    fn framing(&mut self) -> &mut dyn Framing {
        match self {
            Self::Http2(it) => it,
            Self::WebSocket(it) => it,
            Self::Mqtt(it) => it,
        }
    }
}

impl Follower {
    /// For a connection on which the server has sent nothing yet.
    pub fn new(protocol: StreamProtocol) -> Self {
        let dialect = match protocol {
            StreamProtocol::Grpc | StreamProtocol::Http2 => Dialect::Http2(Http2::default()),
            StreamProtocol::WebSocket => Dialect::WebSocket(WebSocket::default()),
            StreamProtocol::Mqtt => Dialect::Mqtt(Mqtt::default()),
        };
        Self { dialect, phase: Phase::Opening, skip: 0, asked_at: None, active_at: None }
    }

    /// What is known of the connection.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Whether the bytes to the client still have to pass through [`Self::follow`].
    pub fn must_see_bytes(&self) -> bool {
        !matches!(self.phase, Phase::Passing | Phase::Foreign)
    }

    /// Whether the client's bytes have to pass through [`Self::follow_client`].
    pub fn must_see_client(&self) -> bool {
        matches!(self.dialect, Dialect::Http2(_))
    }

    /// Takes in the client's next `bytes`, and returns whether they may go on to the server. They may not once the
    /// client has been told that no further call will run.
    pub fn follow_client(&mut self, bytes: &[u8]) -> bool {
        let Dialect::Http2(http2) = &mut self.dialect else { return true };
        http2.calls.follow_client(bytes);
        self.phase != Phase::Closed
    }

    /// The client is to leave. Asking again changes nothing.
    pub fn ask(&mut self, now: Instant) {
        self.asked_at.get_or_insert(now);
    }

    /// Bytes have passed, in either direction.
    pub fn note_activity(&mut self, now: Instant) {
        self.active_at = Some(now);
    }

    /// From when on the request goes out at a frame boundary. `None` if none is to be made.
    pub fn due_at(&self) -> Option<Instant> {
        let asked_at = self.asked_at?;
        let any_call = match &self.dialect {
            Dialect::Http2(http2) => http2.calls.any_open(),
            _ => None,
        };
        let latest = asked_at + PATIENCE;
        match (self.phase, any_call) {
            // hyper's client, and so tonic's, fails its next call after a GOAWAY that finds one open.
            (Phase::Open, Some(true)) => Some(latest),
            (Phase::Open, _) => Some(self.active_at.map_or(asked_at, |at| latest.min(at + QUIET))),
            (Phase::Finishing, Some(false)) => Some(asked_at + GRACE),
            _ => None,
        }
    }

    /// Takes in the server's next `bytes`, and returns how many it has taken: all, unless the request is due and they
    /// have a boundary. It then stops at the last, and the request must be [taken](Self::depart) before the rest.
    pub fn follow(&mut self, bytes: &[u8], now: Instant) -> usize {
        let (is_due, mut last_boundary) = (self.due_at().is_some_and(|at| at <= now), None);
        self.advance(bytes, |follower, taken| {
            if is_due && follower.is_at_boundary() {
                last_boundary = Some((follower.clone(), taken));
            }
        });
        // A server that is ending the connection itself is left to do so.
        let Some((then, taken)) = last_boundary.filter(|_| self.may_depart()) else {
            return bytes.len();
        };
        *self = then;
        taken
    }

    /// Takes in `bytes` that have been sent already, so that no request can go among them.
    pub fn follow_sent(&mut self, bytes: &[u8]) {
        self.advance(bytes, |_, _| {});
    }

    /// The request to leave, if it is due and can be sent after the bytes that have been followed. It comes once,
    /// and in HTTP/2 a second time, to end the connection.
    pub fn depart(&mut self, now: Instant) -> Option<Departure> {
        if self.due_at()? > now || !self.is_at_boundary() {
            return None;
        }
        let (departure, phase) = self.dialect.framing().depart();
        (self.phase, self.asked_at) = (phase, Some(now));
        Some(departure)
    }

    fn may_depart(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Finishing)
    }

    fn is_at_boundary(&mut self) -> bool {
        self.may_depart() && self.skip == 0 && self.dialect.framing().is_between_messages()
    }

    /// `visit` sees the follower before each step and at the end, with the number of bytes that it has taken.
    fn advance(&mut self, bytes: &[u8], mut visit: impl FnMut(&mut Self, usize)) {
        let mut taken = 0;
        while matches!(self.phase, Phase::Opening | Phase::Open | Phase::Finishing) {
            visit(self, taken);
            let Some(&byte) = bytes.get(taken) else { return };
            let skipped = self.skip.min((bytes.len() - taken) as u64);
            (self.skip, taken) = (self.skip - skipped, taken + skipped.max(1) as usize);
            if skipped == 0 {
                match self.dialect.framing().take(byte) {
                    Verdict::More => {}
                    Verdict::Payload(length, phase) => (self.skip, self.phase) = (length, phase),
                    Verdict::Passing => self.phase = Phase::Passing,
                    Verdict::Foreign => self.phase = Phase::Foreign,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests;
