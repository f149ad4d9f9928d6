//! The server's response, which tells a WebSocket from other HTTP.

use serde::{Deserialize, Serialize};

/// How a response begins that switches protocols. Any byte matches the `x`.
const STATUS_LINE: &[u8] = b"HTTP/1.x 101";
/// Where the status code begins in [`STATUS_LINE`].
const STATUS_CODE: usize = 9;
/// Only the response to a WebSocket's handshake has this header.
const ACCEPT_HEADER: &[u8] = b"sec-websocket-accept:";
/// How the header begins by which the server agrees to MQTT, without its spaces. Old clients add a version.
const MQTT_HEADER: &[u8] = b"sec-websocket-protocol:mqtt";

/// What the server's bytes have turned out to be.
pub(super) enum Response {
    Incomplete,
    NoHttp,
    /// A response that switches to no other protocol.
    PlainHttp,
    /// A switch to a protocol other than WebSocket.
    OtherProtocol,
    WebSocket,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Handshake {
    /// So many bytes into the status line.
    Status(usize),
    Headers(Headers),
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Headers {
    /// So many bytes into a line, not counting blanks.
    column: usize,
    /// Whether the line has begun as [`ACCEPT_HEADER`] does so far.
    matches: bool,
    /// Whether that header has come.
    accepts: bool,
    /// Whether the line has begun as [`MQTT_HEADER`] does so far.
    matches_mqtt: bool,
    /// Whether that header has come.
    names_mqtt: bool,
}

impl Default for Handshake {
    fn default() -> Self {
        Self::Status(0)
    }
}

impl Handshake {
    /// Whether the server has chosen MQTT as the subprotocol.
    pub(super) fn names_mqtt(&self) -> bool {
        matches!(self, Self::Headers(Headers { names_mqtt: true, .. }))
    }

    pub(super) fn read(&mut self, byte: u8) -> Response {
        match self {
            Self::Status(at)
                if !STATUS_LINE.get(*at).is_some_and(|it| [byte, b'x'].contains(it)) =>
            {
                return if *at >= STATUS_CODE { Response::PlainHttp } else { Response::NoHttp };
            }
            Self::Status(at) if *at + 1 < STATUS_LINE.len() => *at += 1,
            Self::Status(_) => {
                *self = Self::Headers(Headers { column: 1, ..Headers::default() });
            }
            Self::Headers(headers) => return headers.read(byte),
        }
        Response::Incomplete
    }
}

impl Headers {
    fn read(&mut self, byte: u8) -> Response {
        match byte {
            b'\r' | b' ' | b'\t' => {}
            b'\n' if self.column == 0 && self.accepts => return Response::WebSocket,
            b'\n' if self.column == 0 => return Response::OtherProtocol,
            b'\n' => *self = Self { column: 0, matches: true, matches_mqtt: true, ..*self },
            _ => {
                let byte = byte.to_ascii_lowercase();
                self.matches &= ACCEPT_HEADER.get(self.column) == Some(&byte);
                self.matches_mqtt &= MQTT_HEADER.get(self.column) == Some(&byte);
                self.column = self.column.saturating_add(1);
                self.accepts |= self.matches && self.column == ACCEPT_HEADER.len();
                self.names_mqtt |= self.matches_mqtt && self.column == MQTT_HEADER.len();
            }
        }
        Response::Incomplete
    }
}
