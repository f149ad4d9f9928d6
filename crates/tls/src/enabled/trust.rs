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
use super::pem::Pem;

pub(crate) struct Trust<'a> {
    pub(crate) file: Pem<'a>,
    roots: Arc<RootCertStore>,
    /// A CA that has no list here has revoked nothing.
    revoked: Vec<CertificateRevocationListDer<'static>>,
}

impl<'a> Trust<'a> {
    pub(crate) fn load(path: &'a Path) -> Result<Self, TlsError> {
        let (file, mut roots) = (Pem::read("CA file", path)?, RootCertStore::empty());
        if let (0, _) = roots.add_parsable_certificates(file.all()?) {
            return Err(file.fault("holds no certificate"));
        }
        let revoked = file.all()?;
        if has_two_for_one_ca(&revoked) {
            return Err(file.fault("has two revocation lists of one CA; keep only the newer"));
        }
        Ok(Self { roots: roots.into(), revoked, file })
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

/// The verifier would obey only the first, and a list that is appended comes last.
fn has_two_for_one_ca(lists: &[CertificateRevocationListDer<'_>]) -> bool {
    let readable = lists.iter().filter_map(|der| BorrowedCertRevocationList::from_der(der).ok());
    let lists = Vec::from_iter(readable.map(CertRevocationList::from));
    let scopes = lists.iter().map(|list| (list.issuer(), list.issuing_distribution_point()));
    HashSet::<_>::from_iter(scopes).len() < lists.len()
}
