//! The count of a server's spare connections.

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Debug, Default)]
pub(crate) struct Spares(Mutex<Tally>);

#[derive(Debug, Default)]
struct Tally {
    open: u32,
    last_ended_at: Option<Instant>,
}

/// A spare counts until this is dropped.
pub(crate) struct CountedSpare<'a>(&'a Spares);

impl Spares {
    /// Counts one more, unless there are `most` already.
    pub(crate) fn add(&self, most: u32) -> Option<CountedSpare<'_>> {
        let mut tally = self.0.lock();
        (tally.open < most).then(|| {
            tally.open += 1;
            CountedSpare(self)
        })
    }

    pub(crate) fn any(&self) -> bool {
        self.0.lock().open > 0
    }

    /// When there last was one.
    pub(crate) fn last_held_at(&self) -> Option<Instant> {
        let tally = self.0.lock();
        if tally.open > 0 { Some(Instant::now()) } else { tally.last_ended_at }
    }
}

impl Drop for CountedSpare<'_> {
    fn drop(&mut self) {
        let mut tally = self.0.0.lock();
        *tally = Tally { open: tally.open - 1, last_ended_at: Some(Instant::now()) };
    }
}
