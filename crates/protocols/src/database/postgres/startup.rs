//! The packets that a connection can begin with.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::message::{FOREIGN, pairs};
use crate::database::interned::Interned;
use crate::database::{Blob, Error, Link, Socket};

const VERSION_3: u32 = 3 << 16;
const CANCEL_CODE: u32 = 80_877_102;
const SSL_CODE: u32 = 80_877_103;
const GSS_CODE: u32 = 80_877_104;
/// The server takes no longer packet.
const LONGEST_PACKET: usize = 10_000;
/// The first byte of a TLS handshake, which no packet's length begins with.
const TLS_HANDSHAKE: u8 = 0x16;

/// The packet that asks for TLS.
pub const SSL_REQUEST: &[u8] = b"\0\0\0\x08\x04\xd2\x16\x2f";

/// What a client has begun with.
#[derive(Debug)]
pub enum Opening {
    /// It asks for TLS, and waits for an `S` or an `N`.
    SslRequest,
    /// It asks for GSSAPI encryption with this packet, and waits for a `G` or an `N`.
    GssRequest(Blob),
    /// It has begun a TLS handshake without asking. Those bytes are left unread.
    DirectTls,
    /// It wants the query of another connection cancelled.
    Cancel(CancelKey),
    /// It opens a session.
    Startup(Startup),
}

/// A whole StartupMessage.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Startup(Interned);

/// A backend's process id and its secret. Cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(from = "Blob", into = "Blob")]
pub struct CancelKey(Arc<Blob>);

/// Reads a client's next packet.
pub async fn read_opening(link: &mut Link<impl Socket>) -> Result<Opening, Error> {
    link.fill(4).await?;
    if link.input[0] == TLS_HANDSHAKE {
        return Ok(Opening::DirectTls);
    }
    let number = |bytes: &[u8]| bytes.first_chunk().map_or(0, |it| u32::from_be_bytes(*it));
    let length = number(&link.input) as usize;
    if !(8..=LONGEST_PACKET).contains(&length) {
        return Err(FOREIGN);
    }
    let packet = link.take(length).await?;
    Ok(match number(&packet[4..]) {
        // Bytes behind such a request were not encrypted, and must not be taken for part of the session.
        SSL_CODE | GSS_CODE if !link.input.is_empty() => return Err(FOREIGN),
        SSL_CODE => Opening::SslRequest,
        GSS_CODE => Opening::GssRequest(packet[..].into()),
        CANCEL_CODE => Opening::Cancel(Blob::from(&packet[8..]).into()),
        _ => Opening::Startup(Startup(packet[..].into())),
    })
}

/// Sends a server a `request` for encryption, and returns whether it agrees.
pub async fn request_tls(link: &mut Link<impl Socket>, request: &[u8]) -> Result<bool, Error> {
    link.send(request).await?;
    match (&*link.take(1).await?, link.input.is_empty()) {
        (b"S" | b"G", true) => Ok(true),
        (b"N", true) => Ok(false),
        (b"E", _) => Err(Error::Unavailable("it cannot start a process for the connection".into())),
        _ => Err(FOREIGN),
    }
}

impl Startup {
    /// The packet for version 3.0 of the protocol, with these names and values.
    pub fn new(parameters: &[(&str, &str)]) -> Self {
        let texts = parameters.iter().flat_map(|(name, value)| [name, "\0", value, "\0"]);
        Self(Blob(packet(VERSION_3, String::from_iter(texts.chain(["\0"])).as_bytes())).into())
    }

    /// The packet.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The name of the user.
    pub fn user(&self) -> &[u8] {
        self.get(b"user").unwrap_or_default()
    }

    /// The name of the database, which is the user's by default.
    pub fn database(&self) -> &[u8] {
        self.get(b"database").filter(|name| !name.is_empty()).unwrap_or(self.user())
    }

    /// Whether it opens an ordinary session in version 3 of the protocol, and not one for replication.
    pub fn is_ordinary(&self) -> bool {
        let is_off = |value: &[u8]| {
            ["false", "off", "no", "0"].iter().any(|off| value.eq_ignore_ascii_case(off.as_bytes()))
        };
        self.0.get(4..6) == Some(&[0, 3]) && self.get(b"replication").is_none_or(is_off)
    }

    /// The last value of a name counts, as it does for the server.
    fn get(&self, name: &[u8]) -> Option<&[u8]> {
        pairs(self.0.get(8..)?).filter(|(known, _)| *known == name).last().map(|(_, value)| value)
    }
}

impl CancelKey {
    /// The packet that cancels the query of its backend.
    pub fn request(&self) -> Vec<u8> {
        packet(CANCEL_CODE, &self.0)
    }
}

impl From<Blob> for CancelKey {
    fn from(bytes: Blob) -> Self {
        Self(bytes.into())
    }
}

impl From<CancelKey> for Blob {
    fn from(key: CancelKey) -> Self {
        Self::clone(&key.0)
    }
}

fn packet(code: u32, body: &[u8]) -> Vec<u8> {
    [&(8 + body.len() as u32).to_be_bytes(), &code.to_be_bytes(), body].concat()
}
