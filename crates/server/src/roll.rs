//! The open sessions, so that some of them can be offered a move.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::session::Session;

#[derive(Debug, Default)]
pub(crate) struct Roll(Mutex<Sessions>);

#[derive(Debug, Default)]
struct Sessions {
    by_number: BTreeMap<u64, Session>,
    enrolled: u64,
    /// The number from which the next turn begins.
    turn: u64,
}

impl Roll {
    pub(crate) fn enrol(self: &Arc<Self>, session: Session) -> Enrolled {
        let mut sessions = self.0.lock();
        let number = sessions.enrolled;
        sessions.enrolled += 1;
        sessions.by_number.insert(number, session);
        Enrolled { roll: self.clone(), number }
    }

    /// Goes round from the oldest to the newest, so that sessions which decline keep no other waiting.
    pub(crate) fn next_in_turn(&self) -> Option<Session> {
        let Sessions { by_number, turn, .. } = &mut *self.0.lock();
        let (number, session) = by_number.range(*turn..).next().or(by_number.first_key_value())?;
        *turn = number + 1;
        Some(session.clone())
    }
}

/// A session is on the roll until this is dropped.
#[derive(Debug)]
pub(crate) struct Enrolled {
    roll: Arc<Roll>,
    number: u64,
}

impl Drop for Enrolled {
    fn drop(&mut self) {
        self.roll.0.lock().by_number.remove(&self.number);
    }
}
