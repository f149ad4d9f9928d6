//! What a session presents to each server that it asks.

use bytes::Bytes;
use zklb_wire::SessionId;

use crate::credentials::CredentialSource;

#[derive(Clone)]
pub(crate) struct SessionIdentity {
    pub(crate) id: SessionId,
    /// The state that the session's last handler has left for the next one.
    pub(crate) state: Bytes,
    pub(crate) credentials: Option<CredentialSource>,
}

impl SessionIdentity {
    /// The identity in a hello that opens no session: that of a probe or a stream.
    pub(crate) const NONE: Self =
        Self { id: SessionId::from_bytes([0; 16]), state: Bytes::new(), credentials: None };
}
