//! Loading our own certificate and key. A fault for which every peer would refuse them is reported here, where the file
//! can be named.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use webpki::{EndEntityCert, KeyUsage};

use super::error::TlsError;
use super::fault::{date, describe_unusable};
use super::pem::{Kind, Pem, Section, UNPARSABLE, Warning, certificate_text};
use super::trust_settings;

#[derive(Clone, Debug)]
pub(crate) struct IdentityFiles {
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
}

pub(crate) struct Identity {
    pub(crate) resolver: Arc<SingleCertAndKey>,
    /// The certificates and the key that are in use, as plain PEM.
    pub(crate) texts: (String, String),
}

impl IdentityFiles {
    pub(crate) fn load(
        &self,
        usage: KeyUsage,
        provider: &CryptoProvider,
        warnings: &mut Vec<Warning>,
    ) -> Result<Identity, TlsError> {
        let certificate = Pem::read("certificate", &self.certificate)?;
        let key = Pem::read("private key", &self.key)?;
        if key.sections.iter().any(Section::is_encrypted) {
            return Err(key.fault("has a passphrase; take it off with \"openssl pkey\""));
        }
        let chain = chain(&certificate, warnings)?;
        let own = chain.first().ok_or_else(|| certificate.fault("holds no certificate"))?;
        check_own_fields(own, usage).map_err(|problem| certificate.fault(problem))?;

        let section = key.sections.iter().find(|section| section.kind() == Kind::Key);
        let section = section.ok_or_else(|| key.fault("holds no private key"))?;
        let texts = (chain.iter().map(|der| certificate_text(der)).collect(), section.text());
        let secret = PrivateKeyDer::from_pem_slice(texts.1.as_bytes());
        let secret = secret.map_err(|_| key.damaged(section.line))?;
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

        warnings.extend(unused(&certificate, &key, section));
        Ok(Identity { resolver: Arc::new(pair.into()), texts })
    }
}

/// The certificates in `file`, without OpenSSL's trust settings, which must not be sent to a peer.
fn chain(
    file: &Pem<'_>,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let mut chain = Vec::new();
    for section in file.sections.iter().filter(|section| section.kind() == Kind::Certificate) {
        let whole = file.decode(section)?;
        let der = trust_settings::split(&whole).map_or(&whole[..], |(der, _)| der);
        let der = CertificateDer::from(der.to_vec());
        // It is sent all the same, since a peer with another TLS library may be able to use it.
        if webpki::anchor_from_trusted_cert(&der).is_err() {
            warnings.push(file.unused(section, UNPARSABLE));
        }
        chain.push(der);
    }
    Ok(chain)
}

/// A warning for each section that is neither in the chain nor the key that is `used`.
fn unused(certificate: &Pem<'_>, key: &Pem<'_>, used: &Section) -> Vec<Warning> {
    let is_key = |it: &Section| it.kind() == Kind::KeyParameters || it.is_copy_of(used);
    let mut warnings = Vec::new();
    for section in &certificate.sections {
        if section.kind() != Kind::Certificate && !is_key(section) {
            warnings.push(certificate.unused(section, "is not a certificate, nor the key in use"));
        }
    }
    for section in &key.sections {
        // The certificate and the key may be in one file.
        if !is_key(section) && !certificate.sections.iter().any(|it| it.is_copy_of(section)) {
            warnings.push(key.unused(section, "is not the first private key"));
        }
    }
    warnings
}

/// Checks a certificate's own fields, such as its expiry and usage. The verifier does that before it looks for an
/// issuer, so an unknown issuer here means that they have passed.
fn check_own_fields(own: &CertificateDer<'_>, usage: KeyUsage) -> Result<(), String> {
    let verify = |own: EndEntityCert<'_>| {
        own.verify_for_usage(&[], &[], &[], UnixTime::now(), usage, None, None).map(drop)
    };
    match EndEntityCert::try_from(own).and_then(verify) {
        // A certificate that is not yet valid passes, since it may only be ahead of this machine's clock.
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
        Err(error) => Err(describe_unusable(&error)),
    }
}
