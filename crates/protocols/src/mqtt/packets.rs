//! The packets of one direction of an MQTT connection.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::cursor::Cursor;

// The first byte of each kind of packet. That of a PUBLISH also has flags.
pub(super) const CONNECT: u8 = 0x10;
pub(super) const CONNACK: u8 = 0x20;
const PUBLISH: u8 = 0x30;
const PUBACK: u8 = 0x40;
const PUBREC: u8 = 0x50;
const PUBCOMP: u8 = 0x70;
const SUBSCRIBE: u8 = 0x82;
const SUBACK: u8 = 0x90;
const UNSUBSCRIBE: u8 = 0xa2;
const UNSUBACK: u8 = 0xb0;
pub(super) const DISCONNECT: u8 = 0xe0;
pub(super) const AUTH: u8 = 0xf0;

const QOS: u8 = 0x06;
/// Set in each byte of a length but the last.
const CONTINUES: u8 = 0x80;
const MAX_LENGTH_BYTES: usize = 4;
/// In version 5 a reason code follows a PUBREC's id, and from this value up it refuses the publish.
const FIRST_ERROR: u8 = 0x80;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Packets {
    pub(crate) cursor: Cursor,
    pub(crate) body: Body,
    /// The ids of the publishes and changes of subscription that the other peer has yet to acknowledge in full.
    pub(crate) unacknowledged: BTreeSet<u16>,
    /// The unacknowledged packets that were in flight when the client was asked to leave.
    #[serde(skip)]
    pub(crate) marked: BTreeSet<u16>,
    /// Whether the packet at the cursor is being dropped.
    #[serde(skip)]
    pub(crate) is_dropped: bool,
}

/// How far the body of the packet at the cursor has been searched for its id.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Body {
    /// The packet's first byte.
    first: u8,
    next: Field,
    /// The high byte of the number that is being read.
    high: Option<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Field {
    TopicLength,
    /// So many bytes of it are left.
    Topic(u16),
    Id,
    /// That of the PUBREC with this id.
    Reason(u16),
    /// Nothing more is of interest.
    #[default]
    Rest,
}

/// What has been read.
pub(super) enum Event {
    /// A packet's header, with its first byte and the length of its body.
    Header(u8, u64),
    /// The last acknowledgement of the other peer's packet with this id.
    Acknowledged(u16),
    Invalid,
}

pub(super) fn is_publish(first: u8) -> bool {
    first & 0xf0 == PUBLISH
}

pub(super) fn needs_acknowledgement(first: u8) -> bool {
    is_publish(first) && first & QOS != 0 || matches!(first, SUBSCRIBE | UNSUBSCRIBE)
}

impl Packets {
    /// Whether the other peer has had whole packets only.
    pub(super) fn is_at_boundary(&self) -> bool {
        self.cursor.is_between_frames() || self.is_dropped
    }

    /// Whether the other peer owes an acknowledgement, or is being sent a packet that will need one.
    pub(super) fn is_owed_acknowledgement(&self) -> bool {
        !self.unacknowledged.is_empty()
            || !self.is_at_boundary() && needs_acknowledgement(self.body.first)
    }

    /// The cursor, once the packet's id has been read, or if it has none.
    pub(super) fn opaque_cursor(&mut self) -> Option<&mut Cursor> {
        (self.body.next == Field::Rest).then_some(&mut self.cursor)
    }

    /// Reads a byte of a header or a piece of a body, and returns how many bytes that was.
    pub(super) fn read(&mut self, bytes: &[u8]) -> (usize, Option<Event>) {
        let wanted = match self.body.next {
            Field::Rest => bytes.len(),
            Field::Topic(left) => bytes.len().min(left.into()),
            _ => 1,
        };
        match self.cursor.skip_payload(&bytes[..wanted.max(1)]) {
            Some(read) => (read, self.read_body(&bytes[..read])),
            None => (1, self.read_header(bytes[0])),
        }
    }

    fn read_header(&mut self, byte: u8) -> Option<Event> {
        let (&first, digits) = self.cursor.header.push(byte).split_first()?;
        let next = match first {
            _ if self.is_dropped => Field::Rest,
            _ if is_publish(first) && needs_acknowledgement(first) => Field::TopicLength,
            SUBSCRIBE | UNSUBSCRIBE | PUBACK | PUBREC | PUBCOMP | SUBACK | UNSUBACK => Field::Id,
            _ => Field::Rest,
        };
        self.body = Body { first, next, high: None };
        if digits.last()? & CONTINUES != 0 {
            return (digits.len() == MAX_LENGTH_BYTES).then_some(Event::Invalid);
        }
        let length = digits.iter().rfold(0, |all, digit| all << 7 | u64::from(digit & !CONTINUES));
        self.cursor.begin_payload(length);
        Some(Event::Header(first, length))
    }

    /// `bytes` lie within one field, and are a single byte unless that is a topic or the rest.
    fn read_body(&mut self, bytes: &[u8]) -> Option<Event> {
        let Body { first, next, high } = &mut self.body;
        let topic = |left| if left == 0 { Field::Id } else { Field::Topic(left) };
        let mut number = || {
            let number = high.take().map(|high| u16::from_be_bytes([high, bytes[0]]));
            *high = number.is_none().then_some(bytes[0]);
            number
        };
        match *next {
            Field::TopicLength => *next = topic(number()?),
            Field::Topic(left) => *next = topic(left.saturating_sub(bytes.len() as u16)),
            Field::Id => {
                let id = number()?;
                *next = if *first == PUBREC { Field::Reason(id) } else { Field::Rest };
                if needs_acknowledgement(*first) {
                    self.unacknowledged.insert(id);
                } else if *first != PUBREC {
                    return Some(Event::Acknowledged(id));
                }
            }
            Field::Reason(id) => {
                *next = Field::Rest;
                return (bytes[0] >= FIRST_ERROR).then_some(Event::Acknowledged(id));
            }
            Field::Rest => {}
        }
        None
    }
}
