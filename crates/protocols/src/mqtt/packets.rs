//! The packets of one direction of an MQTT connection.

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
const DUPLICATE: u8 = 0x08;
/// Set in each byte of a length but the last.
const CONTINUES: u8 = 0x80;
const MAX_LENGTH_BYTES: usize = 4;
/// In version 5, a PUBREC's reason code is its third byte, and from this value up it refuses the publish.
const FIRST_ERROR: u8 = 0x80;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Packets {
    pub(crate) cursor: Cursor,
    /// How many publishes and changes of subscription the other peer has yet to acknowledge in full.
    pub(crate) unacknowledged: u32,
    /// Set by the first publish that is not a resend from an earlier connection.
    pub(crate) has_new_publish: bool,
    /// Whether the packet at the cursor is being dropped.
    #[serde(skip)]
    pub(crate) is_dropped: bool,
}

pub(super) struct Packet {
    pub(super) first: u8,
    pub(super) length: u64,
    is_refusal: bool,
}

/// The bytes are not a packet.
pub(super) struct Invalid;

pub(super) fn is_publish(first: u8) -> bool {
    first & 0xf0 == PUBLISH
}

pub(super) fn needs_acknowledgement(first: u8) -> bool {
    is_publish(first) && first & QOS != 0 || matches!(first, SUBSCRIBE | UNSUBSCRIBE)
}

impl Packet {
    /// Whether it is the last acknowledgement of something that the other peer has sent.
    pub(super) fn completes_exchange(&self) -> bool {
        matches!(self.first, PUBACK | PUBCOMP | SUBACK | UNSUBACK) || self.is_refusal
    }
}

impl Packets {
    /// Whether the other peer has had whole packets only.
    pub(super) fn is_at_boundary(&self) -> bool {
        self.cursor.is_between_frames() || self.is_dropped
    }

    /// Adds `byte` to the header at the cursor, and returns the packet once enough of it is known.
    pub(super) fn read_header(
        &mut self,
        byte: u8,
        is_dropped: bool,
    ) -> Result<Option<Packet>, Invalid> {
        self.is_dropped = is_dropped;
        let &[first, ref rest @ ..] = self.cursor.header.push(byte) else { return Ok(None) };
        let Some(last_digit) = rest.iter().position(|digit| digit & CONTINUES == 0) else {
            return if rest.len() < MAX_LENGTH_BYTES { Ok(None) } else { Err(Invalid) };
        };
        let (digits, body) = rest.split_at(last_digit + 1);
        let length = digits.iter().rfold(0, |all, digit| all << 7 | u64::from(digit & !CONTINUES));
        let is_refusal = match body {
            _ if first != PUBREC || length < 3 => false,
            [_, _, reason] => *reason >= FIRST_ERROR,
            _ => return Ok(None),
        };
        let payload_left = length.saturating_sub(body.len() as u64);
        self.cursor.begin_payload(payload_left);
        if !is_dropped {
            self.count(first);
        }
        Ok(Some(Packet { first, length, is_refusal }))
    }

    /// Resends from an earlier connection come first. A duplicate after those repeats a publish that is counted.
    fn count(&mut self, first: u8) {
        if !needs_acknowledgement(first) {
            return;
        }
        let is_duplicate = is_publish(first) && first & DUPLICATE != 0;
        if !(is_duplicate && self.has_new_publish) {
            self.unacknowledged = self.unacknowledged.saturating_add(1);
        }
        self.has_new_publish |= is_publish(first) && !is_duplicate;
    }
}
