//! Our share of a server's count in the roster: a dial at first, then a session.

use std::time::Instant;

use zklb_balance::{Count, Roster};
use zklb_registry::Address;

use crate::shared_roster::SharedRoster;

pub(crate) struct Claim {
    pub(crate) roster: SharedRoster,
    pub(crate) server: Address,
    pub(crate) manner: Manner,
    landed: bool,
}

/// How the server is to be dialled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    Handshake,
    Plain,
    /// A plain server cannot say that it is full, so the roster says it in its place.
    PlainButFull,
}

impl Claim {
    /// `locked` is `roster`, so that no other pick comes between choosing a server and claiming it.
    pub(crate) fn new(
        roster: &SharedRoster,
        locked: &mut Roster<Address>,
        server: Address,
    ) -> Self {
        let manner = match locked.is_plain(&server) {
            false => Manner::Handshake,
            true if locked.seems_full(&server) => Manner::PlainButFull,
            true => Manner::Plain,
        };
        locked.dialing(&server);
        Self { roster: roster.clone(), server, manner, landed: false }
    }

    pub(crate) fn heard(&mut self, count: zklb_wire::Count, landed: bool) -> Count {
        let zklb_wire::Count { connections, weight, ramp, revision } = count;
        let (count, mut roster) =
            (Count { connections, weight, ramp, revision }, self.roster.lock());
        if landed {
            roster.landed(&self.server, Instant::now());
            self.landed = true;
        }
        roster.heard(&self.server, count, Instant::now());
        count
    }

    /// A plain server has accepted the dial that was made when it `began`.
    pub(crate) fn connected(&mut self, began: Instant, landed: bool) {
        let (mut roster, now) = (self.roster.lock(), Instant::now());
        roster.shook_hands(&self.server, now - began, now);
        roster.reached(&self.server, now);
        if landed {
            roster.landed(&self.server, now);
            self.landed = true;
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut roster = self.roster.lock();
        if self.landed {
            roster.closed(&self.server, Instant::now())
        } else {
            roster.gave_up(&self.server)
        }
    }
}
