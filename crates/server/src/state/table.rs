//! The open sessions or streams, so that some of them can be offered a move.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;
use tokio::time::Instant;
use zklb_balance::{Offer, Trim, Usage, in_shedding_order};
use zklb_protocols::Rates;

use super::offer::Movable;

/// 2⁶⁴ over the golden ratio. Its multiples never repeat, and any run of them is spread evenly.
const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Debug, Default)]
pub(crate) struct SessionTable(Mutex<Sessions>);

#[derive(Debug, Default)]
struct Sessions {
    by_number: BTreeMap<u64, Arc<dyn Movable>>,
    /// How many of the connections prefer this server's zone.
    preferring_zone: usize,
    latest: u64,
    /// The number at which the next round begins.
    cursor: u64,
}

impl SessionTable {
    pub(crate) fn insert(
        self: &Arc<Self>,
        session: Arc<dyn Movable>,
        prefers_zone: bool,
    ) -> TableEntry {
        let mut sessions = self.0.lock();
        let number = sessions.latest.wrapping_add(STRIDE);
        sessions.latest = number;
        sessions.by_number.insert(number, session);
        sessions.preferring_zone += usize::from(prefers_zone);
        TableEntry { table: self.clone(), number, prefers_zone }
    }

    /// Whether most connections prefer this server's zone, and so would not move out of it.
    pub(crate) fn prefers_own_zone(&self) -> bool {
        let sessions = self.0.lock();
        sessions.preferring_zone * 2 > sessions.by_number.len()
    }

    /// Visits each connection once, beginning where the last round stopped. The order mixes old and new connections, so
    /// that one client's many sessions, which may all decline, do not delay the others.
    pub(crate) fn round(&self) -> impl Iterator<Item = Arc<dyn Movable>> {
        let sessions = self.0.lock().by_number.len();
        std::iter::from_fn(|| self.next_in_turn()).take(sessions)
    }

    pub(crate) fn all(&self) -> Vec<Arc<dyn Movable>> {
        self.0.lock().by_number.values().cloned().collect()
    }

    /// Tells each connection that the terms of any offer to it may have changed.
    pub(crate) fn reconsider_offers(&self) {
        self.all().iter().for_each(|session| session.reconsider());
    }

    /// Has every stream reset, because the program is down.
    pub(crate) fn close_all(&self) {
        self.all().iter().for_each(|stream| stream.close());
    }

    /// The connections in the order in which they are best asked to leave.
    pub(crate) fn in_shedding_order(&self) -> impl Iterator<Item = Arc<dyn Movable>> + use<> {
        in_shedding_order(usages(self.all().into_iter()))
    }

    /// The connections that are to be made `offer`, in order to carry out `trim`.
    pub(crate) fn choose(&self, trim: Trim, offer: Offer) -> Vec<Arc<dyn Movable>> {
        trim.choose(usages(self.staying()), 0.0, |it| it.allows(offer), &mut Rng::new())
    }

    /// The work of the connections that have not been asked to leave.
    pub(crate) fn staying_work(&self) -> Rates {
        let now = Instant::now().into();
        self.staying().map(|it| it.activity().work(now)).sum()
    }

    fn staying(&self) -> impl Iterator<Item = Arc<dyn Movable>> {
        self.all().into_iter().filter(|it| it.progress().is_staying())
    }

    fn next_in_turn(&self) -> Option<Arc<dyn Movable>> {
        let Sessions { by_number, cursor, .. } = &mut *self.0.lock();
        let (number, session) = by_number.range(*cursor..).next().or(by_number.first_key_value())?;
        *cursor = number.wrapping_add(1);
        Some(session.clone())
    }
}

fn usages(connections: impl Iterator<Item = Arc<dyn Movable>>) -> Vec<(Arc<dyn Movable>, Usage)> {
    let now = Instant::now();
    connections.map(|it| (it.clone(), it.usage(now))).collect()
}

/// A session is in the table until this is dropped.
#[derive(Debug)]
pub(crate) struct TableEntry {
    table: Arc<SessionTable>,
    number: u64,
    pub(crate) prefers_zone: bool,
}

impl Drop for TableEntry {
    fn drop(&mut self) {
        let mut sessions = self.table.0.lock();
        sessions.by_number.remove(&self.number);
        sessions.preferring_zone -= usize::from(self.prefers_zone);
    }
}
