//! WebSocket, by RFC 6455: an HTTP/1.1 response, and then frames.
//!
//! The close frame waits for the replies that are outstanding. It then goes out in a silence or, if the connection
//! stays busy, together with a message, so that the client's next request does not cross it.
//!
//! Where the messages carry MQTT, that tells what is outstanding, and the broker gets its DISCONNECT first.

pub(crate) mod frames;
pub(crate) mod handshake;
pub(crate) mod plain_http;
pub(crate) mod replies;

use std::time::{Duration, Instant};

use self::frames::{Event, Frames, SERVICE_RESTART, clients_last_message};
use self::handshake::{Handshake, Response};
use self::plain_http::PlainHttp;
use self::replies::Replies;
use crate::cursor::Cursor;
use crate::dialect::{Dialect, Insertion, Phase};
use crate::mqtt::{Mqtt, NORMAL_DISCONNECT};
use crate::timing::{Timing, Urgency, WAIT_FOR_QUIET};
use crate::{Peer, Readiness};

/// After this much silence, a client is taken to have reacted to all that it has been sent, however far away it is.
const SILENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub(crate) struct WebSocket {
    pub(crate) phase: Phase,
    /// It is read while the phase is [`Phase::Opening`].
    pub(crate) handshake: Handshake,
    /// Set while the phase is [`Phase::Opening`], once the server has answered a request in plain HTTP.
    pub(crate) plain_http: Option<PlainHttp>,
    pub(crate) from_server: Frames,
    /// `None` while the client's frame boundaries are unknown.
    pub(crate) from_client: Option<Frames>,
    pub(crate) replies: Replies,
    /// The MQTT connection that the messages carry, while its packets can be read.
    pub(crate) mqtt: Option<Box<Mqtt>>,
    /// Set once that connection's broker has had its DISCONNECT.
    pub(crate) has_told_broker: bool,
}

impl WebSocket {
    fn read_opening(&mut self, source: Peer, bytes: &[u8]) -> usize {
        match (source, &mut self.plain_http) {
            (Peer::Client, Some(plain_http)) => plain_http.read_request(bytes),
            (Peer::Client, None) => {}
            (Peer::Server, Some(plain_http)) if !plain_http.has_asked() => {}
            (Peer::Server, _) => {
                self.read_handshake(bytes[0]);
                return 1;
            }
        }
        bytes.len()
    }

    fn read_handshake(&mut self, byte: u8) {
        let outcome = self.handshake.read(byte);
        self.phase = match outcome {
            Response::Incomplete => return,
            Response::NoHttp if self.plain_http.is_none() => Phase::Foreign,
            Response::NoHttp | Response::PlainHttp => {
                self.handshake = Handshake::default();
                self.plain_http = Some(PlainHttp::default());
                return;
            }
            Response::OtherProtocol => Phase::Passing,
            Response::WebSocket => Phase::Open,
        };
        self.plain_http = None;
        if self.phase == Phase::Open {
            // A client sends no frame before it has had the response.
            self.from_client = Some(Frames::default());
            self.mqtt = self.handshake.names_mqtt().then(Box::default);
        }
    }

    fn read_frames(&mut self, source: Peer, bytes: &[u8], timing: &Timing) -> usize {
        let frames = match (source, &mut self.from_client) {
            (Peer::Server, _) => &mut self.from_server,
            (Peer::Client, Some(frames)) if self.phase == Phase::Open => frames,
            (Peer::Client, _) => return bytes.len(),
        };
        let (read, event) = frames.read(source, bytes);
        match event {
            Some(Event::Payload) => {
                if let Some(mqtt) = &mut self.mqtt {
                    // Without the request it only reads. A packet cannot be dropped from within a message.
                    let timing = Timing { request: None, ..*timing };
                    mqtt.read_all(source, &frames.payload.unmask(&bytes[..read]), &timing);
                }
            }
            Some(Event::Message { is_compressed }) => {
                self.mqtt.take_if(|_| is_compressed);
                match source {
                    Peer::Client => self.replies.note_request(timing.now),
                    Peer::Server => self.replies.note_reply(),
                }
            }
            Some(Event::Close) => self.phase = Phase::Passing,
            Some(Event::Invalid) if source == Peer::Server => self.phase = Phase::Foreign,
            Some(Event::Invalid) => {
                self.from_client = None;
                self.mqtt = None;
            }
            None => {}
        }
        read
    }

    /// The MQTT connection inside, if its broker can be given a DISCONNECT.
    fn open_mqtt(&self) -> Option<&Mqtt> {
        self.mqtt.as_deref().filter(|mqtt| mqtt.phase == Phase::Open && mqtt.from_client.is_some())
    }

    fn close_due_at(&self, timing: &Timing) -> Option<Instant> {
        let request = timing.lossy_request()?;
        Some(match self.replies.given_up_at(request) {
            _ if request.urgency == Urgency::Immediate => request.since,
            Some(at) => at,
            // A client may answer the message that is passing now, unless the close frame comes with it.
            None if timing.active_at == timing.now => request.since + WAIT_FOR_QUIET,
            None => timing.active_at + SILENCE,
        })
    }

    fn disconnect_due_at(&self, mqtt: &Mqtt, timing: &Timing) -> Option<Instant> {
        let request = timing.lossy_request()?;
        let is_at_boundary = self.from_client.as_ref()?.is_between_messages()
            && mqtt.from_client.as_ref()?.cursor.is_between_frames();
        match mqtt.readiness() {
            _ if !is_at_boundary => None,
            _ if request.urgency == Urgency::Immediate => Some(request.since),
            Readiness::Busy => None,
            _ => Some(timing.once_quiet(request)),
        }
    }
}

impl Dialect for WebSocket {
    fn phase(&self) -> Phase {
        self.phase
    }

    fn readiness(&self) -> Readiness {
        match self.open_mqtt() {
            Some(mqtt) => mqtt.readiness(),
            None if self.replies.is_awaited() => Readiness::Busy,
            None => Readiness::Lossy,
        }
    }

    fn read(&mut self, source: Peer, bytes: &[u8], timing: &Timing) -> usize {
        match self.phase {
            Phase::Opening => self.read_opening(source, bytes),
            _ => self.read_frames(source, bytes, timing),
        }
    }

    fn opaque_cursor(&mut self, source: Peer) -> Option<&mut Cursor> {
        let frames = match source {
            Peer::Client => self.from_client.as_mut()?,
            Peer::Server => &mut self.from_server,
        };
        self.mqtt.is_none().then_some(&mut frames.cursor)
    }

    /// No frame may follow a close frame. Unless the server has had one in the client's name, the client's last
    /// messages and its own close frame still reach it.
    fn drops(&self, source: Peer, _: u8, _: &Timing) -> bool {
        match source {
            Peer::Client => self.has_told_broker,
            Peer::Server => self.phase == Phase::Closed,
        }
    }

    fn insertion_due_at(&self, source: Peer, timing: &Timing) -> Option<Instant> {
        match (source, self.phase, self.open_mqtt()) {
            (Peer::Client, Phase::Open, Some(mqtt)) => self.disconnect_due_at(mqtt, timing),
            (Peer::Client, ..) => None,
            _ if !self.from_server.is_between_messages() => None,
            (_, Phase::Open, None) => self.close_due_at(timing),
            (_, Phase::Finishing, _) => Some(timing.inserted_at),
            _ => None,
        }
    }

    fn insert(&mut self, source: Peer) -> Insertion {
        if source == Peer::Server {
            self.phase = Phase::Closed;
            return Insertion { bytes: SERVICE_RESTART.into(), ends_output: false };
        }
        self.phase = Phase::Finishing;
        self.has_told_broker = true;
        Insertion { bytes: clients_last_message(NORMAL_DISCONNECT), ends_output: false }
    }
}
