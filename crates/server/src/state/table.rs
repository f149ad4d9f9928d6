//! The open sessions or streams, so that some of them can be offered a move.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use zklb_balance::in_order_of_asking;

use super::offer::Movable;

/// 2⁶⁴ over the golden ratio. Its multiples never repeat, and any run of them is spread evenly.
const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Debug, Default)]
pub(crate) struct SessionTable(Mutex<Sessions>);

#[derive(Debug, Default)]
struct Sessions {
    by_number: BTreeMap<u64, Arc<dyn Movable>>,
    /// How many of them prefer this server's zone.
    at_home: usize,
    latest: u64,
    /// The number from which the next round goes on.
    cursor: u64,
}

impl SessionTable {
    pub(crate) fn insert(self: &Arc<Self>, session: Arc<dyn Movable>, at_home: bool) -> TableEntry {
        let mut sessions = self.0.lock();
        let number = sessions.latest.wrapping_add(STRIDE);
        sessions.latest = number;
        sessions.by_number.insert(number, session);
        sessions.at_home += usize::from(at_home);
        TableEntry { table: self.clone(), number, at_home }
    }

    /// Whether most sessions would not leave the zone.
    pub(crate) fn is_zoned(&self) -> bool {
        let sessions = self.0.lock();
        sessions.at_home * 2 > sessions.by_number.len()
    }

    /// Goes round once, from where the last round stopped. The order mixes old and new, so that one
    /// client's many sessions, which may all decline, keep no others waiting.
    pub(crate) fn round(&self) -> impl Iterator<Item = Arc<dyn Movable>> {
        let sessions = self.0.lock().by_number.len();
        std::iter::from_fn(|| self.next_in_turn()).take(sessions)
    }

    pub(crate) fn all(&self) -> Vec<Arc<dyn Movable>> {
        self.0.lock().by_number.values().cloned().collect()
    }

    /// Tells each that the terms of any offer to it may have changed.
    pub(crate) fn reconsider_offers(&self) {
        self.all().iter().for_each(|session| session.reconsider());
    }

    /// Streams, those first that a reconnect disturbs least.
    pub(crate) fn quietest_first(&self) -> impl Iterator<Item = Arc<dyn Movable>> + use<> {
        let now = Instant::now();
        in_order_of_asking(
            self.all().into_iter().map(|stream| (stream.clone(), stream.usage(now))).collect(),
        )
    }

    fn next_in_turn(&self) -> Option<Arc<dyn Movable>> {
        let Sessions { by_number, cursor, .. } = &mut *self.0.lock();
        let (number, session) = by_number.range(*cursor..).next().or(by_number.first_key_value())?;
        *cursor = number.wrapping_add(1);
        Some(session.clone())
    }
}

/// A session is in the table until this is dropped.
#[derive(Debug)]
pub(crate) struct TableEntry {
    table: Arc<SessionTable>,
    number: u64,
    pub(crate) at_home: bool,
}

impl Drop for TableEntry {
    fn drop(&mut self) {
        let mut sessions = self.table.0.lock();
        sessions.by_number.remove(&self.number);
        sessions.at_home -= usize::from(self.at_home);
    }
}
