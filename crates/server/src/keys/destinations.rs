//! Choosing the next owner of a key. The keys that leave at about the same time share one reading of the peers.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use zklb_balance::Offer;
use zklb_registry::{Address, Peers, Record, Registry};

use crate::rebalance::peers;
use crate::state::State;

const READING_LASTS: Duration = Duration::from_millis(500);
/// How long a peer that has refused or failed is asked only if there is no other.
const AVOID_FOR: Duration = Duration::from_secs(2);

pub(super) struct Destinations {
    registry: Registry,
    reading: tokio::sync::Mutex<Reading>,
    avoided_until: Mutex<BTreeMap<Address, Instant>>,
}

struct Reading {
    reader: Peers,
    /// The keys that have been sent since are counted in.
    peers: Vec<Record>,
    expires_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NoDestination {
    /// No other server of keys is up.
    NoPeer,
    /// None has room for the key on these terms.
    NoRoom,
    /// ZooKeeper cannot be asked.
    Unknown,
}

impl Destinations {
    pub(super) fn new(registry: &Registry) -> Self {
        let reading =
            Reading { reader: Peers::new(registry), peers: Vec::new(), expires_at: Instant::now() };
        Self {
            registry: registry.clone(),
            reading: reading.into(),
            avoided_until: Mutex::default(),
        }
    }

    /// The least loaded peer that may take a key with so many `sessions`, and the highest load at which it should.
    pub(super) async fn choose(
        &self,
        state: &State,
        sessions: u32,
        offer: Offer,
        prefers_zone: bool,
    ) -> Result<(Address, f64), NoDestination> {
        let Reading { reader, peers, expires_at } = &mut *self.reading.lock().await;
        if *expires_at <= Instant::now() {
            let sample = peers::sample(state, &self.registry, reader, false).await;
            *peers = sample
                .ok_or(NoDestination::Unknown)?
                .into_iter()
                .map(|(it, _)| it.record)
                .collect();
            *expires_at = Instant::now() + READING_LASTS;
            fastrand::shuffle(peers);
        }
        if peers.is_empty() {
            return Err(NoDestination::NoPeer);
        }
        let mut avoided = self.avoided_until.lock();
        avoided.retain(|_, until| *until > Instant::now());
        let own = state.counter.count();
        let ceiling = |peer: &Record| offer.ceiling_for_group(sessions, own, peer.count());
        let is_remote = |peer: &Record| prefers_zone && peer.zone != state.config.zone;
        let fits = |peer: &Record| {
            peer.connections.saturating_add(sessions) <= peer.cap_on_load().unwrap_or(u32::MAX)
                && load(peer) <= ceiling(peer)
                && (offer == Offer::ANYWHERE || !is_remote(peer))
        };
        let rank = |peer: &Record| (avoided.contains_key(&peer.address), is_remote(peer));
        let peer = peers.iter_mut().filter(|peer| fits(peer)).min_by(|a, b| {
            rank(a).cmp(&rank(b)).then(load(a).total_cmp(&load(b))).then(a.keys.cmp(&b.keys))
        });
        let peer = peer.ok_or(NoDestination::NoRoom)?;
        // The peer checks the ceiling against its count alone.
        let ceiling = ceiling(peer) - (load(peer) - peer.count().load());
        peer.connections = peer.connections.saturating_add(sessions);
        peer.keys = peer.keys.map(|keys| keys.saturating_add(1));
        Ok((peer.address.clone(), ceiling))
    }

    pub(super) fn avoid(&self, peer: &Address) {
        self.avoided_until.lock().insert(peer.clone(), Instant::now() + AVOID_FOR);
    }
}

fn load(peer: &Record) -> f64 {
    peer.count_by_work().load()
}
