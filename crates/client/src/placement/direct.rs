//! The first round of a search, for a caller that dials a plain server on its own thread.
//!
//! A listener relays outside tokio, so a full [search](super::search) costs each connection two hand-overs between
//! threads. Most connections need no more than one `connect` to an IP address, and the listener can make that itself.
//! The pick, the claim, the hedge delay and the handling of the outcome are the search's own. Only the socket is
//! the caller's. If anything else is needed, or the dial fails, the caller falls back on a full search.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::time::Instant;
use zklb_balance::{Pick, Policy, Round};

use super::Placer;
use super::claim::{Claim, DialKind};
use super::dial::failure;

/// A server that has been picked for the caller to dial. It counts as that server's load until it is reported on
/// or dropped.
pub struct Proposal {
    /// The address to dial.
    pub address: SocketAddr,
    /// When to give up on the dial.
    pub deadline: std::time::Instant,
    began: Instant,
    claim: Claim,
}

impl Placer {
    /// Picks and claims the first choice, unless that would mean waiting for counts, a name or a handshake.
    /// `key` is called only if the policy reads keys.
    pub(crate) fn propose(&self, key: impl FnOnce() -> Arc<[u8]>) -> Option<Proposal> {
        let discovery = self.discovery();
        if !discovery.source().is_recent() {
            return None;
        }
        let mut roster = discovery.current();
        if !discovery.is_direct() {
            return None;
        }
        let mut pick = match roster.rules().policy {
            Policy::Hash | Policy::Custom(_) => Pick::new(key()),
            _ => Pick::default(),
        };
        let (round, delay) = self.dialer.claim_round(&mut pick, &mut roster)?;
        // This releases the lock, which a claim takes when it is dropped.
        self.dialer.probe(roster);

        let Round::Checked { server: claim, .. } = round else { return None };
        let address = (claim.server.host().ip()?, claim.server.port()).into();
        let began = Instant::now();
        let deadline = (began + delay).into();
        (claim.kind == DialKind::Plain).then_some(Proposal { address, deadline, began, claim })
    }

    /// Records that the dial of a proposal has succeeded. The claim now stands for the open stream.
    pub(crate) fn connected(&self, Proposal { began, mut claim, .. }: Proposal) -> Claim {
        claim.connected(began, true);
        self.dialer.granted(began.elapsed());
        *self.last_error.lock() = None;
        claim
    }

    /// Records that the dial of a proposal has failed or, with no `error`, has passed its deadline.
    pub(crate) fn failed(&self, Proposal { claim, .. }: Proposal, error: Option<io::Error>) {
        match error {
            Some(error) => failure(&claim, error.into()).record(self.metrics()),
            None => self.dialer.late(&claim.server),
        }
    }
}
