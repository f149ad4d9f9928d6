//! How a client bears a GOAWAY, as told by the `user-agent` of its first request.
//!
//! Only the first request can be decoded by itself, since later ones refer to HPACK's table of earlier headers.

use loona_hpack::Decoder;
use serde::{Deserialize, Serialize};

use super::frame::{Frame, HEADERS, PADDED, PRIORITY};

/// The most bytes of the first request that are searched.
const MAX_BLOCK: usize = 4096;

/// These finish their open calls, and make new ones on a new connection. `grpc-c` is under gRPC's libraries for
/// Python, C++, Ruby and PHP.
const GRACEFUL: [&str; 6] =
    ["grpc-c/", "grpc-java-", "grpc-go/", "grpc-node-js/", "grpc-dotnet/", "Go-http-client/"];
/// These fail every open call, in versions that are in wide use. An idle httpx does not read its connection, so it
/// even meets the GOAWAY in its next call.
const FRAGILE: [&str; 3] = ["python-httpx/", "grpc-python-grpclib/", "Java-http-client/"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Tolerance {
    /// The client loses nothing by a GOAWAY.
    Graceful,
    /// The client finishes its open calls, but can fail one that it begins as the GOAWAY arrives. tonic does.
    DropsNewCall,
    /// The client may fail a call if one is open.
    #[default]
    Unknown,
    /// The client can fail a call whenever the GOAWAY comes.
    Fragile,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum UserAgent {
    #[default]
    Awaited,
    Reading(Box<FirstRequest>),
    Known(Tolerance),
}

/// The payload of the client's first HEADERS frame.
#[derive(Clone)]
pub(crate) struct FirstRequest {
    payload: Vec<u8>,
    wanted: usize,
    /// Where the headers begin, after any pad length and priority.
    offset: usize,
}

/// The headers are left out, because they may hold credentials.
impl std::fmt::Debug for FirstRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FirstRequest").finish_non_exhaustive()
    }
}

impl UserAgent {
    pub(crate) fn tolerance(&self) -> Tolerance {
        match self {
            Self::Known(tolerance) => *tolerance,
            Self::Awaited | Self::Reading(_) => Tolerance::Unknown,
        }
    }

    pub(super) fn begin_frame(&mut self, Frame { kind, flags, length, .. }: Frame) {
        if matches!(self, Self::Awaited) && kind == HEADERS {
            let wanted = MAX_BLOCK.min(length as usize);
            let offset = usize::from(flags & PADDED != 0) + 5 * usize::from(flags & PRIORITY != 0);
            *self = Self::Reading(FirstRequest { payload: Vec::new(), wanted, offset }.into());
        }
    }

    pub(super) fn read_payload(&mut self, bytes: &[u8]) {
        let Self::Reading(request) = self else { return };
        let FirstRequest { payload, wanted, offset } = &mut **request;
        payload.extend_from_slice(&bytes[..bytes.len().min(*wanted - payload.len())]);
        if payload.len() == *wanted {
            *self = Self::Known(tolerance_in(payload.get(*offset..).unwrap_or_default()));
        }
    }
}

fn tolerance_in(block: &[u8]) -> Tolerance {
    let mut found = None;
    // A block that is cut short or padded ends in an error, after the headers that are whole.
    let _ = Decoder::new().decode_with_cb(block, |name, value| {
        if *name == *b"user-agent" {
            found.get_or_insert_with(|| tolerance_of(&String::from_utf8_lossy(&value)));
        }
    });
    found.unwrap_or_default()
}

/// An application may put products of its own ahead of its library's.
fn tolerance_of(user_agent: &str) -> Tolerance {
    let names_any = |libraries: &[&str]| {
        user_agent.split(' ').any(|product| libraries.iter().any(|it| product.starts_with(it)))
    };
    if names_any(&FRAGILE) {
        Tolerance::Fragile
    } else if names_any(&["tonic/"]) {
        Tolerance::DropsNewCall
    } else if names_any(&GRACEFUL) {
        Tolerance::Graceful
    } else {
        Tolerance::Unknown
    }
}
