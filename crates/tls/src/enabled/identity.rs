//! Our own certificate and key. What every peer would refuse is refused here, where it can be named.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use webpki::{EndEntityCert, KeyUsage};

use super::error::TlsError;
use super::fault::{date, unfit};
use super::pem::Pem;

#[derive(Clone, Debug)]
pub(crate) struct IdentityFiles {
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
}

pub(crate) struct Identity {
    pub(crate) resolver: Arc<SingleCertAndKey>,
    /// Of the certificate and of the key.
    pub(crate) texts: (String, String),
}

impl IdentityFiles {
    pub(crate) fn load(
        &self,
        usage: KeyUsage,
        provider: &CryptoProvider,
    ) -> Result<Identity, TlsError> {
        let certificate = Pem::read("certificate", &self.certificate)?;
        let key = Pem::read("private key", &self.key)?;
        if key.text.contains("ENCRYPTED") {
            return Err(key.fault("has a passphrase; take it off with \"openssl pkey\""));
        }
        let chain = certificate.all::<CertificateDer>()?;
        let own = chain.first().ok_or_else(|| certificate.fault("holds no certificate"))?;
        vet(own, usage).map_err(|problem| certificate.fault(problem))?;

        let secret = key.all::<PrivateKeyDer>()?.into_iter().next();
        let secret = secret.ok_or_else(|| key.fault("holds no private key"))?;
        let pair =
            CertifiedKey::from_der(chain, secret, provider).map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => key.fault(format!(
                    "does not belong to the first certificate in {:?}",
                    self.certificate
                )),
                _ => {
                    key.fault("is not RSA of 2048 bits or more, ECDSA on a NIST curve, or Ed25519")
                }
            })?;
        Ok(Identity { resolver: Arc::new(pair.into()), texts: (certificate.text, key.text) })
    }
}

/// The verifier checks a certificate's own fields before it looks for an issuer, of which it gets none here.
fn vet(own: &CertificateDer<'_>, usage: KeyUsage) -> Result<(), String> {
    let verify = |own: EndEntityCert<'_>| {
        own.verify_for_usage(&[], &[], &[], UnixTime::now(), usage, None, None).map(drop)
    };
    match EndEntityCert::try_from(own).and_then(verify) {
        // A new one may only be ahead of this machine's clock.
        Ok(()) | Err(webpki::Error::UnknownIssuer | webpki::Error::CertNotValidYet { .. }) => {
            Ok(())
        }
        Err(webpki::Error::CertExpired { not_after, .. }) => {
            Err(format!("expired at {}", date(not_after)))
        }
        Err(webpki::Error::RequiredEkuNotFoundContext(_)) => {
            Err(match usage == KeyUsage::server_auth() {
                true => "is not for servers: its extendedKeyUsage lacks serverAuth".into(),
                false => "is not for clients: its extendedKeyUsage lacks clientAuth".into(),
            })
        }
        Err(error) => Err(unfit(&error)),
    }
}
