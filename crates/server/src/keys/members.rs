//! The sessions of one key.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use zklb_wire::{Follower, SessionId};

use crate::session::Session;
use crate::session::outbox::{Dismissal, OVERHEAD, Outbox, QUEUE_BYTES};
use crate::state::counter::Counted;

#[derive(Debug, Default)]
pub(super) struct Members {
    /// By id and a serial number, since a session that fails over can briefly be here twice.
    present: BTreeMap<(SessionId, u64), Session>,
    latest: u64,
    /// The sessions that are on their way from the last owner.
    expected: BTreeMap<SessionId, Expected>,
    /// Set while the key is leaving. No session can join.
    pub(super) is_sealed: bool,
}

#[derive(Debug)]
struct Expected {
    ticket: u64,
    /// `None` once they would not fit into the session's outbox.
    pushes: Option<Vec<Bytes>>,
    bytes: usize,
    /// Its place in the server's count, unless this is a test.
    _counted: Option<Counted>,
}

impl Expected {
    fn push(&mut self, payload: Bytes) {
        self.bytes += payload.len() + OVERHEAD;
        self.pushes.take_if(|_| self.bytes > QUEUE_BYTES);
        self.pushes.iter_mut().for_each(|pushes| pushes.push(payload.clone()));
    }
}

impl Members {
    pub(super) fn len(&self) -> u32 {
        (self.present.len() + self.expected.len()) as u32
    }

    /// How many sessions have ever joined.
    pub(super) fn arrivals(&self) -> u64 {
        self.latest
    }

    pub(super) fn ids(&self) -> Vec<SessionId> {
        let present = self.present.keys().map(|(id, _)| *id);
        Vec::from_iter(BTreeSet::from_iter(present.chain(self.expected.keys().copied())))
    }

    pub(super) fn expect(&mut self, followers: Vec<Follower>, count: impl Fn() -> Option<Counted>) {
        for Follower { session, ticket, pushes } in followers {
            let mut expected =
                Expected { ticket, pushes: Some(Vec::new()), bytes: 0, _counted: count() };
            pushes.into_iter().for_each(|push| expected.push(push));
            self.expected.insert(session, expected);
        }
    }

    pub(super) fn expects(&self, session: SessionId) -> bool {
        self.expected.contains_key(&session)
    }

    pub(super) fn forget_expected(&mut self) {
        self.expected.clear();
    }

    /// Adds a session, and returns its serial number. It gets the pushes that it has missed if its `ticket` shows that
    /// those are all, and is otherwise told to catch up.
    pub(super) fn add(&mut self, session: &Session, ticket: u64) -> u64 {
        let outbox = session.outbox();
        let expected = self.expected.remove(&session.id()).filter(|it| it.ticket == ticket);
        match expected.and_then(|it| it.pushes) {
            Some(missed) => missed.into_iter().for_each(|push| outbox.push_or_skip(push)),
            None => outbox.note_gap(),
        }
        self.latest += 1;
        self.present.insert((session.id(), self.latest), session.clone());
        self.latest
    }

    pub(super) fn remove(&mut self, session: SessionId, number: u64) {
        self.present.remove(&(session, number));
    }

    /// Pushes to one session, or with `None` to all.
    pub(super) fn push(&mut self, to: Option<SessionId>, payload: &Bytes) {
        let every = (SessionId::from_bytes([0; 16]), SessionId::from_bytes([u8::MAX; 16]));
        let (first, last) = to.map_or(every, |id| (id, id));
        for (_, session) in self.present.range((first, 0)..=(last, u64::MAX)) {
            session.outbox().push_or_skip(payload.clone());
        }
        self.expected.range_mut(first..=last).for_each(|(_, it)| it.push(payload.clone()));
    }

    /// The sessions for the next owner to expect. Those that are here will be given `ticket`.
    pub(super) fn followers(&self, ticket: u64) -> Vec<Follower> {
        let present = self.present.keys().map(|&(session, _)| Follower {
            session,
            ticket,
            pushes: Vec::new(),
        });
        let expected = self.expected.iter().filter_map(|(&session, it)| {
            Some(Follower { session, ticket: it.ticket, pushes: it.pushes.clone()? })
        });
        present.chain(expected).collect()
    }

    pub(super) fn wake(&self) {
        self.present.values().map(Session::outbox).for_each(Outbox::wake);
    }

    /// Sends the sessions away. They stay members until they have gone.
    pub(super) fn dismiss(&mut self, dismissal: &Dismissal) {
        self.is_sealed = true;
        self.forget_expected();
        self.present.values().for_each(|session| session.outbox().dismiss(dismissal.clone()));
    }
}
