//! MQTT 3.1, 3.1.1 and 5.

use super::framing::{Framing, Header, Verdict};
use super::{Departure, Phase};

const CONNACK: u8 = 0x20;
const DISCONNECT: u8 = 0xe0;
const AUTH: u8 = 0xf0;
/// Set in each byte of a length but the last.
const CONTINUES: u8 = 0x80;

/// The reason 0x9C and a reason string, without which paho's client reads no reason at all.
const USE_ANOTHER_SERVER: &[u8] = b"\xe0\x0b\x9c\x09\x1f\x00\x06moving";

#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub(super) struct Mqtt {
    header: Header,
    /// Known from the CONNACK, which has properties only in version 5.
    is_version_5: Option<bool>,
}

impl Framing for Mqtt {
    fn take(&mut self, byte: u8) -> Verdict {
        let (kind, length) = match *self.header.push(byte) {
            [CONNACK | AUTH] => return Verdict::More,
            [kind] if self.is_version_5.is_some() && kind >> 4 != 0 => return Verdict::More,
            [_] | [] => return Verdict::Foreign,
            [_, _, _, _, last] if last & CONTINUES != 0 => return Verdict::Foreign,
            [.., last] if last & CONTINUES != 0 => return Verdict::More,
            [kind, ref digits @ ..] => (
                kind,
                digits.iter().rev().fold(0, |all, digit| all << 7 | u64::from(digit & !CONTINUES)),
            ),
        };
        self.header.clear();
        match (kind, self.is_version_5) {
            (DISCONNECT, _) => return Verdict::Passing,
            (CONNACK, None) if length < 2 => return Verdict::Foreign,
            (CONNACK, None) => self.is_version_5 = Some(length > 2),
            _ => {}
        }
        Verdict::Payload(
            length,
            if self.is_version_5.is_some() { Phase::Open } else { Phase::Opening },
        )
    }

    fn is_between_messages(&self) -> bool {
        self.header.is_empty()
    }

    fn depart(&mut self) -> (Departure, Phase) {
        let bytes = if self.is_version_5 == Some(true) { USE_ANOTHER_SERVER } else { &[] };
        (Departure { bytes: bytes.into(), ends_output: true }, Phase::Closed)
    }
}
