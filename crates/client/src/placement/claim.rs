//! Our share of a server's count in the roster: a dial at first, then a session.

use tokio::time::Instant;
use zklb_balance::{Count, Roster};
use zklb_registry::Address;

use crate::discovery::roster::SharedRoster;

pub(crate) struct Claim {
    pub(crate) roster: SharedRoster,
    pub(crate) server: Address,
    pub(crate) kind: DialKind,
    landed: bool,
}

/// How the server is to be dialled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DialKind {
    Handshake,
    Plain,
    /// A plain server cannot say that it is full, so the roster says it in its place.
    PlainButFull,
}

impl Claim {
    /// `locked` is the lock on `roster` under which `server` was chosen, so that no other pick comes in between.
    pub(crate) fn new(
        roster: &SharedRoster,
        locked: &mut Roster<Address>,
        server: Address,
    ) -> Self {
        let kind = match locked.is_plain(&server) {
            false => DialKind::Handshake,
            true if locked.seems_full(&server) => DialKind::PlainButFull,
            true => DialKind::Plain,
        };
        locked.dialing(&server);
        Self { roster: roster.clone(), server, kind, landed: false }
    }

    /// The server has told its count, with a welcome if the session has `landed`.
    pub(crate) fn heard(&mut self, count: zklb_wire::Count, landed: bool) -> Count {
        let zklb_wire::Count { connections, weight, ramp, revision } = count;
        let (count, mut roster) =
            (Count { connections, weight, ramp, revision }, self.roster.lock());
        if landed {
            roster.landed(&self.server, Instant::now().into());
            self.landed = true;
        }
        roster.heard(&self.server, count, Instant::now().into());
        count
    }

    /// A plain server has accepted the dial that was made when it `began`.
    pub(crate) fn connected(&mut self, began: Instant, landed: bool) {
        let (mut roster, now) = (self.roster.lock(), Instant::now().into());
        roster.shook_hands(&self.server, began.elapsed(), now);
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
            roster.closed(&self.server, Instant::now().into())
        } else {
            roster.gave_up(&self.server)
        }
    }
}
