//! What an application sends.

use std::time::Duration;

use bytes::Bytes;
use zklb_wire::Metadata;

/// A payload, and whether it is safe to run twice. Anything that converts to [`Bytes`] converts to
/// a request that is not.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) payload: Bytes,
    pub(crate) metadata: Metadata,
    pub(crate) idempotent: bool,
    pub(crate) timeout: Option<Duration>,
}

impl Request {
    /// A request that runs at most once.
    pub fn new(payload: impl Into<Bytes>) -> Self {
        Self {
            payload: payload.into(),
            metadata: Metadata::default(),
            idempotent: false,
            timeout: None,
        }
    }

    /// A request that is sent again if its server is lost before replying, or its handler fails.
    ///
    /// A frozen server that resumes may still run it, even after the retry and later requests.
    pub fn idempotent(payload: impl Into<Bytes>) -> Self {
        Self { idempotent: true, ..Self::new(payload) }
    }

    /// Gives the request its own timeout, in place of the client's.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets `key` beside the payload, such as `traceparent`, in place of any earlier value.
    ///
    /// All keys and values together, with 4 bytes for each pair, may take 4 KiB. They are sent again with each retry.
    #[must_use]
    pub fn metadata(mut self, key: &str, value: &str) -> Self {
        self.metadata.insert(key, value);
        self
    }

    /// The bytes that count against the server's limit on payloads.
    pub(crate) fn size(&self) -> usize {
        self.metadata.size() + self.payload.len()
    }
}

impl<T: Into<Bytes>> From<T> for Request {
    fn from(payload: T) -> Self {
        Self::new(payload)
    }
}
