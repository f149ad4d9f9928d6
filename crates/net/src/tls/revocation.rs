//! Ending the open connections of a peer whose certificate has been revoked since its handshake.
//!
//! No other change that a reload brings ends an open connection, because it is normal for certificates to expire and
//! for CAs to be replaced while connections are healthy.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::Waker;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::{CertificateError, Error};
use zklb_log::{plural, warn};

/// A flag that is set for one connection when its peer's certificate is revoked.
#[derive(Debug, Default)]
pub struct RevocationFlag(Arc<Flag>);

#[derive(Debug, Default)]
struct Flag {
    is_revoked: AtomicBool,
    waker: AtomicWaker,
}

impl RevocationFlag {
    /// Whether the certificate has been revoked, so that no more bytes may pass.
    pub fn is_revoked(&self) -> bool {
        self.0.is_revoked.load(Ordering::Acquire)
    }

    /// Registers `waker` in place of any earlier one. It is woken when the certificate is revoked, or at once if it has
    /// been.
    pub fn wake_on_revocation(&self, waker: &Waker) {
        self.0.waker.register(waker);
        if self.is_revoked() {
            self.0.waker.wake();
        }
    }
}

impl Flag {
    fn revoke(&self) {
        self.is_revoked.store(true, Ordering::Release);
        self.waker.wake();
    }
}

/// A verifier of certificates, made from one reading of a CA file.
#[derive(Clone)]
pub(crate) enum Verifier {
    OfClients(Arc<dyn ClientCertVerifier>),
    OfServers(Arc<WebPkiServerVerifier>),
}

impl Verifier {
    /// Whether `chain` is revoked. It is checked as of `verified_at`, so that its expiry does not hide its revocation.
    fn revokes(&self, chain: &[CertificateDer<'_>], verified_at: UnixTime) -> bool {
        let Some((own, rest)) = chain.split_first() else { return false };
        let error = match self {
            Self::OfClients(verifier) => verifier.verify_client_cert(own, rest, verified_at).err(),
            // The name is checked after revocation, so any will do.
            Self::OfServers(verifier) => {
                let name = ServerName::from(std::net::Ipv4Addr::UNSPECIFIED);
                verifier.verify_server_cert(own, rest, &name, &[], verified_at).err()
            }
        };
        matches!(error, Some(Error::InvalidCertificate(CertificateError::Revoked)))
    }
}

/// The certificates of the peers that have connections open. Each is verified once, however many share it.
#[derive(Default)]
pub(crate) struct OpenPeers(Mutex<Peers>);

#[derive(Default)]
struct Peers {
    by_chain: HashMap<Vec<CertificateDer<'static>>, Peer>,
    /// The verifier from the last reload, if there has been one.
    verifier: Option<Verifier>,
    /// The CAs and revocation lists of that verifier.
    trust: String,
    /// How many more connections are added before those that have closed are cleared away.
    until_sweep: usize,
}

struct Peer {
    verified_at: UnixTime,
    connections: Vec<Weak<Flag>>,
}

impl OpenPeers {
    /// Adds a connection whose peer has just been verified by `chain`, if by any.
    pub(crate) fn add(&self, chain: Option<&[CertificateDer<'static>]>) -> RevocationFlag {
        let revocation = RevocationFlag::default();
        let Some(chain) = chain else { return revocation };
        let verified_at = UnixTime::now();
        let mut peers = self.0.lock();
        match peers.until_sweep.checked_sub(1) {
            Some(left) => peers.until_sweep = left,
            None => peers.sweep(),
        }
        // This handshake may have begun before the last reload, so a new chain is checked again. A chain that is
        // already listed has passed that check.
        let verifier = peers.verifier.clone().filter(|_| !peers.by_chain.contains_key(chain));
        let peer = Peer { verified_at, connections: Vec::new() };
        let connections = &mut peers.by_chain.entry(chain.into()).or_insert(peer).connections;
        connections.push(Arc::downgrade(&revocation.0));
        drop(peers);
        if verifier.is_some_and(|verifier| verifier.revokes(chain, verified_at)) {
            self.end_connections_of(chain);
        }
        revocation
    }

    /// Ends the connections whose certificates `verifier` revokes, if its `trust` has changed. New handshakes go on
    /// meanwhile.
    pub(crate) fn check(&self, verifier: Verifier, trust: &str) {
        let mut peers = self.0.lock();
        if peers.trust == trust {
            return;
        }
        peers.trust = trust.into();
        peers.sweep();
        peers.verifier = Some(verifier.clone());
        let open = peers.by_chain.iter().map(|(chain, peer)| (chain.clone(), peer.verified_at));
        let open = Vec::from_iter(open);
        drop(peers);
        let revoked = open.iter().filter(|(chain, at)| verifier.revokes(chain, *at));
        let ended: usize = revoked.map(|(chain, _)| self.end_connections_of(chain)).sum();
        if ended > 0 {
            warn!("ending {} whose certificate has been revoked", plural(ended, "connection"));
        }
    }

    fn end_connections_of(&self, chain: &[CertificateDer<'static>]) -> usize {
        let peer = self.0.lock().by_chain.remove(chain);
        let open = peer.iter().flat_map(|peer| &peer.connections).filter_map(Weak::upgrade);
        open.map(|flag| flag.revoke()).count()
    }
}

impl Peers {
    /// Forgets the connections that have closed. The next sweep comes when the list may have doubled, so the amortised
    /// cost for each connection is constant.
    fn sweep(&mut self) {
        self.by_chain.retain(|_, peer| {
            peer.connections.retain(|flag| flag.strong_count() > 0);
            !peer.connections.is_empty()
        });
        self.until_sweep = self.by_chain.values().map(|peer| peer.connections.len()).sum();
    }
}
