//! What a session shows to each server that it comes to.

use bytes::Bytes;
use zklb_wire::SessionId;

use crate::credentials::CredentialSource;

#[derive(Clone)]
pub(crate) struct SessionIdentity {
    pub(crate) id: SessionId,
    /// What its last handler has left for the next one.
    pub(crate) state: Bytes,
    pub(crate) credentials: Option<CredentialSource>,
}

impl SessionIdentity {
    /// For a hello that opens no session.
    pub(crate) const NONE: Self =
        Self { id: SessionId::from_bytes([0; 16]), state: Bytes::new(), credentials: None };
}
