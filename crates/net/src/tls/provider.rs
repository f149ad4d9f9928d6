//! The cryptography behind both sides.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};

use super::error::TlsError;

/// The provider, with its random generator seeded. A process's first random byte costs about 100 ms of CPU, so it is
/// drawn here, where it cannot stall a thread that has sessions to serve.
pub(crate) fn seeded() -> Result<Arc<CryptoProvider>, TlsError> {
    let provider = aws_lc_rs::default_provider();
    let drawn = provider.secure_random.fill(&mut [0]);
    drawn.map_err(|cause| TlsError::setup(rustls::Error::from(cause)))?;
    Ok(provider.into())
}
