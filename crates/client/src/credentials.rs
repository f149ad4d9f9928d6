//! The credentials with which a session logs in, and the rule for when they may be sent.

use std::sync::Arc;

use bytes::Bytes;
use zklb_net::sys::Transport;
use zklb_wire::MAX_CREDENTIALS;

use crate::error::ConnectError;

#[derive(Clone)]
pub(crate) struct CredentialSource(Arc<Source>);

struct Source {
    /// Called anew for each server, so that a token can be renewed.
    current: Box<dyn Fn() -> Bytes + Send + Sync>,
    allows_cleartext: bool,
}

impl CredentialSource {
    pub(crate) fn new<C: Into<Bytes>>(
        current: impl Fn() -> C + Send + Sync + 'static,
        allows_cleartext: bool,
    ) -> Self {
        Self(Arc::new(Source { current: Box::new(move || current().into()), allows_cleartext }))
    }

    /// The credentials to send on `transport`. Fails with a denial if they are too large, or would cross the network in
    /// the clear.
    pub(crate) fn for_sending_on(&self, transport: &Transport) -> Result<Bytes, ConnectError> {
        if !self.0.allows_cleartext && !is_private(transport) {
            let cause = "its credentials would cross the network in the clear; use TLS, or accept that with \
                         Client::with_cleartext_credentials or --cleartext-credentials";
            return Err(ConnectError::Denied(cause.into()));
        }
        let credentials = (self.0.current)();
        if credentials.len() > MAX_CREDENTIALS {
            let cause = format!("its credentials are over the limit of {MAX_CREDENTIALS} bytes");
            return Err(ConnectError::Denied(cause));
        }
        Ok(credentials)
    }
}

/// Whether the connection has TLS, or stays on this machine.
fn is_private(transport: &Transport) -> bool {
    let socket = transport.socket();
    let ends = socket.local_addr().ok().zip(socket.peer_addr().ok());
    let is_local = ends.is_some_and(|(own, peer)| peer.ip().is_loopback() || peer.ip() == own.ip());
    is_local || !matches!(transport, Transport::Plain(_))
}
