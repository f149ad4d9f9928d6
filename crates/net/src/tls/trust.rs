//! The CAs that a peer's certificate must come from, and the certificates that they have revoked.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateRevocationListDer;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use webpki::{BorrowedCertRevocationList, CertRevocationList};

use super::error::TlsError;
use super::pem::{Kind, Pem, UNPARSABLE, Warning, certificate_text};
use super::trust_settings::{self, Peers};

const REJECTED: &str = "has trust settings that rule this use out";

pub(crate) struct Trust<'a> {
    file: Pem<'a>,
    roots: Arc<RootCertStore>,
    /// The revocation lists. A CA that has no list here is taken to have revoked nothing.
    revoked: Vec<CertificateRevocationListDer<'static>>,
    /// The CAs and the lists that are in use, as plain PEM.
    pub(crate) text: String,
}

impl<'a> Trust<'a> {
    pub(crate) fn load(
        path: &'a Path,
        peers: Peers,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self, TlsError> {
        let file = Pem::read("CA file", path)?;
        let mut cas = Vec::new();
        let mut revoked = Vec::new();
        let mut text = String::new();
        for section in &file.sections {
            match section.kind() {
                Kind::Certificate => cas.push((section, read_ca(&file.decode(section)?, peers))),
                Kind::RevocationList => {
                    revoked.push(file.decode(section)?.into());
                    text += &section.text();
                }
                _ => warnings
                    .push(file.unused(section, "is neither a certificate nor a revocation list")),
            }
        }
        // A rejection also holds against a plain copy of the certificate, as when it is added to a bundle.
        let rejected = cas.iter().filter_map(|(_, ca)| ca.as_ref().filter(|ca| !ca.allowed));
        let rejected = HashSet::<_>::from_iter(rejected.map(|ca| &ca.der));
        let mut roots = RootCertStore::empty();
        for (section, ca) in &cas {
            match ca {
                Some(ca) if rejected.contains(&ca.der) => {
                    warnings.push(file.unused(section, REJECTED))
                }
                Some(ca) if roots.add(ca.der[..].into()).is_ok() => {
                    text += &certificate_text(&ca.der)
                }
                _ => warnings.push(file.unused(section, UNPARSABLE)),
            }
        }
        if roots.is_empty() {
            return Err(file.fault(match warnings.last().filter(|_| !cas.is_empty()) {
                Some(Warning { line, problem, .. }) => {
                    format!("holds no certificate to trust: the section at line {line} {problem}")
                }
                None => "holds no certificate".into(),
            }));
        }
        if has_two_for_one_ca(&revoked) {
            return Err(file.fault("has two revocation lists of one CA; keep only the newer"));
        }
        Ok(Self { roots: roots.into(), revoked, file, text })
    }

    pub(crate) fn of_servers(
        &self,
        provider: Arc<CryptoProvider>,
    ) -> Result<Arc<WebPkiServerVerifier>, TlsError> {
        let verifier = WebPkiServerVerifier::builder_with_provider(self.roots.clone(), provider);
        let verifier = verifier.with_crls(self.revoked.clone()).allow_unknown_revocation_status();
        verifier.build().map_err(|cause| self.unusable(cause))
    }

    pub(crate) fn of_clients(
        &self,
        provider: Arc<CryptoProvider>,
    ) -> Result<Arc<dyn ClientCertVerifier>, TlsError> {
        let verifier = WebPkiClientVerifier::builder_with_provider(self.roots.clone(), provider);
        let verifier = verifier.with_crls(self.revoked.clone()).allow_unknown_revocation_status();
        verifier.build().map_err(|cause| self.unusable(cause))
    }

    fn unusable(&self, cause: rustls::server::VerifierBuilderError) -> TlsError {
        self.file.fault(format!("has a revocation list that cannot be used: {cause}"))
    }
}

struct Ca {
    der: Vec<u8>,
    /// Whether its trust settings, if any, let it vouch for our peers.
    allowed: bool,
}

fn read_ca(section: &[u8], peers: Peers) -> Option<Ca> {
    let (der, settings) = trust_settings::split(section).ok()?;
    Some(Ca { der: der.into(), allowed: trust_settings::allow(settings, peers).ok()? })
}

/// Whether two lists are from one CA. The verifier would obey only the first, though the newer one is usually appended
/// last.
fn has_two_for_one_ca(lists: &[CertificateRevocationListDer<'_>]) -> bool {
    let readable = lists.iter().filter_map(|der| BorrowedCertRevocationList::from_der(der).ok());
    let lists = Vec::from_iter(readable.map(CertRevocationList::from));
    let scopes = lists.iter().map(|list| (list.issuer(), list.issuing_distribution_point()));
    HashSet::<_>::from_iter(scopes).len() < lists.len()
}
