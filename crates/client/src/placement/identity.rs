//! What a session presents to each server that it asks.

use bytes::Bytes;
use zklb_wire::{SessionId, WantedKey};

use crate::credentials::CredentialSource;

#[derive(Clone)]
pub(crate) struct SessionIdentity {
    pub(crate) id: SessionId,
    /// The state that the session's last handler has left for the next one.
    pub(crate) state: Bytes,
    pub(crate) credentials: Option<CredentialSource>,
    /// Boxed, since most sessions have none.
    pub(crate) key: Option<Box<WantedKey>>,
    /// Set once a server has owned the session's key. No server that ignores the key will do from then on.
    pub(crate) needs_owner: bool,
}

impl SessionIdentity {
    /// The identity in a hello that opens no session: that of a probe or a stream.
    pub(crate) const NONE: Self = Self {
        id: SessionId::from_bytes([0; 16]),
        state: Bytes::new(),
        credentials: None,
        key: None,
        needs_owner: false,
    };
}
