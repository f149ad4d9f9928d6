//! The cryptography behind both sides.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};

use super::error::TlsError;

/// A process's first random byte costs about 100 ms of CPU, in which the generator gathers its seed.
/// It is drawn here, so that no handshake stalls a thread that has sessions to serve.
pub(crate) fn seeded() -> Result<Arc<CryptoProvider>, TlsError> {
    let provider = aws_lc_rs::default_provider();
    let drawn = provider.secure_random.fill(&mut [0]);
    drawn.map_err(|cause| TlsError::setup(rustls::Error::from(cause)))?;
    Ok(provider.into())
}
