//! MQTT 3.1, 3.1.1 and 5.
//!
//! A move waits until every publish and subscription has been acknowledged. The broker then gets a DISCONNECT in the
//! client's name, so that it discards the will, and only then is the client told. It therefore cannot reconnect to a
//! cluster that still takes its old connection for alive.
//!
//! A busy connection may never have a moment with nothing in flight. Once its acknowledgements are seen to keep coming,
//! new publishes are dropped until the earlier ones are done. That ends the connection for them a round trip early:
//! they stay unacknowledged, so a sender that keeps its session sends them again.

pub(crate) mod packets;

use std::time::{Duration, Instant};

use self::packets::{
    AUTH, CONNACK, CONNECT, DISCONNECT, Event, Packets, is_publish, needs_acknowledgement,
};
use crate::cursor::Cursor;
use crate::dialect::{Dialect, Insertion, Phase};
use crate::timing::{Timing, Urgency, WAIT_FOR_QUIET};
use crate::{Peer, Readiness};

/// A DISCONNECT with the reason 0x9C and a reason string, without which paho's client reads no reason at all.
const USE_ANOTHER_SERVER: &[u8] = b"\xe0\x0b\x9c\x09\x1f\x00\x06moving";
/// A client's normal DISCONNECT, which is the same in every version.
pub(crate) const NORMAL_DISCONNECT: &[u8] = &[DISCONNECT, 0];
/// The longest that publishes are dropped for an acknowledgement that does not come, unless the move is patient.
const LONGEST_DROP: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(crate) struct Mqtt {
    pub(crate) phase: Phase,
    /// Known from the CONNACK, which has properties only in version 5.
    pub(crate) is_version_5: Option<bool>,
    pub(crate) from_server: Packets,
    /// `None` if the client's packet boundaries are unknown, so that nothing can be inserted among them.
    pub(crate) from_client: Option<Packets>,
    /// Whether the packets that were in flight at the request to leave have been marked.
    pub(crate) has_marked: bool,
    /// Since when publishes have been dropped.
    pub(crate) dropping_since: Option<Instant>,
    /// Set once the broker has had its DISCONNECT.
    pub(crate) has_told_broker: bool,
}

impl Default for Mqtt {
    fn default() -> Self {
        Self {
            phase: Phase::Opening,
            is_version_5: None,
            from_server: Packets::default(),
            from_client: Some(Packets::default()),
            has_marked: false,
            dropping_since: None,
            has_told_broker: false,
        }
    }
}

impl Mqtt {
    fn has_unacknowledged(&self) -> bool {
        self.from_client.as_ref().is_some_and(|from_client| {
            from_client.is_owed_acknowledgement() || self.from_server.is_owed_acknowledgement()
        })
    }

    /// Whether a packet that begins with `first` is dropped.
    fn drops_packet(&self, first: u8, timing: &Timing) -> bool {
        let is_reliable = is_publish(first) && needs_acknowledgement(first);
        if self.dropping_since.is_some() {
            // In version 5 a publish at QoS 0 may use a topic alias that a dropped one has defined.
            return is_reliable || is_publish(first) && self.is_version_5 == Some(true);
        }
        let mut directions = self.from_client.iter().chain([&self.from_server]);
        is_reliable
            && self.phase == Phase::Open
            && self.has_unacknowledged()
            && self.has_marked
            && directions.all(|packets| packets.marked.is_empty())
            && timing.lossy_request().is_some_and(|it| timing.now >= it.since + WAIT_FOR_QUIET)
    }

    /// Notes what is in flight when the request to leave is first seen.
    fn mark_in_flight(&mut self, timing: &Timing) {
        let is_asked = timing.lossy_request().is_some();
        if is_asked && !self.has_marked {
            for packets in self.from_client.iter_mut().chain([&mut self.from_server]) {
                packets.marked = packets.unacknowledged.clone();
            }
        }
        self.has_marked = is_asked;
    }

    fn packets(&mut self, source: Peer) -> Option<&mut Packets> {
        match source {
            Peer::Client => self.from_client.as_mut(),
            Peer::Server => Some(&mut self.from_server),
        }
    }

    /// Whether a packet from `source` can begin with `first` at this point.
    fn expects(&self, source: Peer, first: u8) -> bool {
        match source {
            Peer::Server if self.phase == Phase::Opening => matches!(first, CONNACK | AUTH),
            _ => first >= CONNECT,
        }
    }

    fn note(&mut self, source: Peer, event: Event) {
        match event {
            Event::Invalid if source == Peer::Client && self.dropping_since.is_none() => {
                self.from_client = None;
            }
            Event::Invalid => self.phase = Phase::Foreign,
            // A move that has begun goes on instead, since passing the bytes unread could send half a dropped packet.
            Event::Header(DISCONNECT, _) if self.phase != Phase::Finishing => {
                self.phase = Phase::Passing;
            }
            Event::Header(CONNACK, length)
                if source == Peer::Server && self.phase == Phase::Opening =>
            {
                self.is_version_5 = Some(length > 2);
                self.phase = if length < 2 { Phase::Foreign } else { Phase::Open };
            }
            Event::Header(..) => {}
            Event::Acknowledged(id) => {
                if let Some(other) = self.packets(source.other()) {
                    other.unacknowledged.remove(&id);
                    other.marked.remove(&id);
                }
            }
        }
    }

    /// When the connection is to end, given that its packets allow that.
    fn end_due_at(&self, timing: &Timing) -> Option<Instant> {
        let request = timing.lossy_request();
        match (self.dropping_since, self.has_unacknowledged()) {
            _ if request.is_some_and(|it| it.urgency == Urgency::Immediate) => Some(timing.now),
            (Some(_), true) if request.is_some_and(|it| it.urgency == Urgency::Patient) => None,
            (Some(since), true) => Some(since + LONGEST_DROP),
            (Some(since), false) => Some(since),
            (None, true) => None,
            (None, false) => request.map(|request| timing.once_quiet(request)),
        }
    }
}

impl Dialect for Mqtt {
    fn phase(&self) -> Phase {
        self.phase
    }

    fn readiness(&self) -> Readiness {
        // With the client's packets unknown, anything may be in flight.
        if self.has_unacknowledged() || self.from_client.is_none() {
            Readiness::Busy
        } else {
            Readiness::Lossy
        }
    }

    fn read(&mut self, source: Peer, bytes: &[u8], timing: &Timing) -> usize {
        let is_dropped = self.drops(source, bytes[0], timing);
        self.mark_in_flight(timing);
        let is_expected = self.expects(source, bytes[0]);
        if source == Peer::Client && self.has_told_broker {
            return bytes.len();
        }
        if is_dropped {
            self.dropping_since.get_or_insert(timing.now);
            self.phase = Phase::Finishing;
        }
        let Some(packets) = self.packets(source) else { return bytes.len() };
        packets.is_dropped = is_dropped;
        let (read, event) = match packets.cursor.is_between_frames() && !is_expected {
            true => (1, Some(Event::Invalid)),
            false => packets.read(bytes),
        };
        if let Some(event) = event {
            self.note(source, event);
        }
        read
    }

    fn opaque_cursor(&mut self, source: Peer) -> Option<&mut Cursor> {
        self.packets(source)?.opaque_cursor()
    }

    fn drops(&self, source: Peer, next: u8, timing: &Timing) -> bool {
        let packets = match source {
            Peer::Client if self.has_told_broker => return true,
            Peer::Server if self.phase == Phase::Closed => return true,
            _ if !self.is_following() => return false,
            Peer::Client => self.from_client.as_ref(),
            Peer::Server => Some(&self.from_server),
        };
        packets.is_some_and(|packets| match packets.cursor.is_between_frames() {
            true => self.drops_packet(next, timing),
            false => packets.is_dropped,
        })
    }

    fn insertion_due_at(&self, source: Peer, timing: &Timing) -> Option<Instant> {
        if !matches!(self.phase, Phase::Open | Phase::Finishing) {
            return None;
        }
        match (source, &self.from_client) {
            (Peer::Client, Some(packets)) if !self.has_told_broker && packets.is_at_boundary() => {
                self.end_due_at(timing)
            }
            (Peer::Client, _) => None,
            (Peer::Server, _) if !self.from_server.is_at_boundary() => None,
            (Peer::Server, Some(_)) => self.has_told_broker.then_some(timing.inserted_at),
            (Peer::Server, None) => self.end_due_at(timing),
        }
    }

    fn insert(&mut self, source: Peer) -> Insertion {
        let bytes = match source {
            Peer::Client => NORMAL_DISCONNECT,
            Peer::Server if self.is_version_5 == Some(true) => USE_ANOTHER_SERVER,
            Peer::Server => &[],
        };
        self.has_told_broker |= source == Peer::Client;
        self.phase = if source == Peer::Client { Phase::Finishing } else { Phase::Closed };
        Insertion { bytes: bytes.into(), ends_output: true }
    }
}
