//! WebSocket, by RFC 6455: an HTTP/1.1 response, and then frames.
//!
//! The protocol has no requests or replies. Each of the server's messages is taken to answer one of the client's, and
//! the close frame waits for the answers that are outstanding.

pub(crate) mod frames;
pub(crate) mod handshake;

use std::time::{Duration, Instant};

use self::frames::{Event, Frames, SERVICE_RESTART};
use self::handshake::Handshake;
use crate::dialect::{Dialect, Insertion, Peer, Phase, Readiness};
use crate::timing::{Request, Timing, Urgency};

/// A message that has had no answer for this long is taken to need none.
const LONGEST_REPLY: Duration = Duration::from_secs(30);
/// How long a [prompt](Urgency::Prompt) move waits for an answer.
const PROMPT_REPLY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default)]
pub(crate) struct WebSocket {
    pub(crate) phase: Phase,
    /// It is read while the phase is [`Phase::Opening`].
    pub(crate) handshake: Handshake,
    pub(crate) from_server: Frames,
    /// `None` while the client's frame boundaries are unknown.
    pub(crate) from_client: Option<Frames>,
    pub(crate) unanswered: Option<Unanswered>,
}

/// The client's messages that the server has yet to answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Unanswered {
    pub(crate) count: u32,
    /// Since when there have been any.
    pub(crate) since: Instant,
    pub(crate) latest_at: Instant,
}

impl Unanswered {
    /// A client that keeps sending messages which need no answer is not waited for anew with each.
    fn given_up_at(self, request: Request) -> Instant {
        let wait = if request.urgency == Urgency::Patient { LONGEST_REPLY } else { PROMPT_REPLY };
        self.latest_at.min(self.since.max(request.since)) + wait
    }
}

impl WebSocket {
    fn read_handshake(&mut self, byte: u8) {
        self.phase = self.handshake.read(byte);
        if self.phase == Phase::Open {
            // A client sends no frame before it has had the response.
            self.from_client = Some(Frames::default());
        }
    }

    fn read_server(&mut self, bytes: &[u8]) -> usize {
        let (read, event) = self.from_server.read(Peer::Server, bytes);
        match event {
            Some(Event::Message) => {
                let one_less = |it: Unanswered| Unanswered { count: it.count - 1, ..it };
                self.unanswered = self.unanswered.filter(|it| it.count > 1).map(one_less);
            }
            Some(Event::Close) => self.phase = Phase::Passing,
            Some(Event::Invalid) => self.phase = Phase::Foreign,
            None => {}
        }
        read
    }

    fn read_client(&mut self, bytes: &[u8], now: Instant) -> usize {
        let Some(frames) = &mut self.from_client else { return bytes.len() };
        let (read, event) = frames.read(Peer::Client, bytes);
        match event {
            Some(Event::Message) => {
                let earlier = self.unanswered.filter(|it| now < it.latest_at + LONGEST_REPLY);
                self.unanswered = Some(Unanswered {
                    count: earlier.map_or(1, |it| it.count.saturating_add(1)),
                    since: earlier.map_or(now, |it| it.since),
                    latest_at: now,
                });
            }
            Some(Event::Close) => self.phase = Phase::Passing,
            Some(Event::Invalid) => self.from_client = None,
            None => {}
        }
        read
    }
}

impl Dialect for WebSocket {
    fn phase(&self) -> Phase {
        self.phase
    }

    fn readiness(&self) -> Readiness {
        if self.unanswered.is_some() { Readiness::Busy } else { Readiness::Lossy }
    }

    fn read(&mut self, source: Peer, bytes: &[u8], timing: &Timing) -> usize {
        match source {
            Peer::Client => self.read_client(bytes, timing.now),
            Peer::Server if self.phase == Phase::Open => self.read_server(bytes),
            Peer::Server => {
                self.read_handshake(bytes[0]);
                1
            }
        }
    }

    /// No frame may follow a close frame. The client's last messages and its own close frame still reach the server.
    fn drops(&self, source: Peer, _: u8, _: &Timing) -> bool {
        source == Peer::Server && self.phase == Phase::Closed
    }

    fn insertion_due_at(&self, source: Peer, timing: &Timing) -> Option<Instant> {
        if source == Peer::Client
            || self.phase != Phase::Open
            || !self.from_server.is_between_messages()
        {
            return None;
        }
        let request = timing.lossy_request()?;
        let quiet_at = timing.once_quiet(request);
        Some(match self.unanswered {
            _ if request.urgency == Urgency::Immediate => request.since,
            Some(unanswered) => unanswered.given_up_at(request).max(quiet_at),
            None => quiet_at,
        })
    }

    fn insert(&mut self, _: Peer) -> Insertion {
        self.phase = Phase::Closed;
        Insertion { bytes: SERVICE_RESTART.into(), ends_output: false }
    }
}
