//! Waiting for a connection that has carried plain HTTP to become a WebSocket, as one of Socket.IO's may.
//!
//! The bodies of requests and responses are not parsed, so a response is read only when the client has just sent the
//! header that asks for a WebSocket. No download can then pass for a handshake, whatever it holds.

use memchr::memchr;
use serde::{Deserialize, Serialize};

/// How the header begins that only the request of a WebSocket's handshake has.
const KEY_HEADER: &[u8] = b"\nsec-websocket-key:";

/// How many bytes of [`KEY_HEADER`] the client has just sent.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct PlainHttp(usize);

impl PlainHttp {
    /// Whether the client has asked for a WebSocket, so that the server's next bytes should be its answer.
    pub(super) fn has_asked(self) -> bool {
        self.0 >= KEY_HEADER.len()
    }

    pub(super) fn read_request(&mut self, mut bytes: &[u8]) {
        while let (Some(expected), [next, rest @ ..]) = (KEY_HEADER.get(self.0), bytes) {
            if next.eq_ignore_ascii_case(expected) {
                self.0 += 1;
                bytes = rest;
            } else {
                self.0 = 0;
                bytes = &bytes[memchr(b'\n', bytes).unwrap_or(bytes.len())..];
            }
        }
    }
}
