//! A guard for one connection's part in the roster's count of a server.
//!
//! A claim is taken under the same lock as the pick, so the next pick already sees it. It counts as a dial at first
//! and then as a session, and dropping it gives it back however the connection ended. It locks the roster to do so,
//! and must not be dropped while that lock is held.

use tokio::time::Instant;
use zklb_balance::{Count, Roster};
use zklb_registry::Address;

use crate::discovery::roster::SharedRoster;

pub(crate) struct Claim {
    pub(crate) roster: SharedRoster,
    pub(crate) server: Address,
    pub(crate) kind: DialKind,
    /// Set once TCP has connected.
    pub(crate) is_accepted: bool,
    /// Whether the server was listed as up when it was picked.
    pub(crate) was_up: bool,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No hello has been written, so the server cannot have counted it.
    Connecting,
    Dialing,
    Landed,
    Refused,
}

/// How the server is to be dialled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DialKind {
    Handshake,
    Plain,
    /// A plain server that has reached its published cap. It cannot refuse, so the dial answers "full" without
    /// connecting.
    PlainButFull,
}

impl Claim {
    /// `locked` is the lock on `roster` under which `server` was picked, so that no other pick comes in between.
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
        let stage = if kind == DialKind::Handshake { Stage::Connecting } else { Stage::Dialing };
        if stage == Stage::Connecting {
            locked.connecting(&server, true);
        }
        let was_up = locked.is_up(&server);
        Self { roster: roster.clone(), server, kind, is_accepted: false, was_up, stage }
    }

    /// A claim for a stream that another process has opened and handed over.
    pub(crate) fn adopt(roster: &SharedRoster, server: Address, is_plain: bool) -> Self {
        let mut locked = roster.lock();
        locked.adopted(server.clone(), is_plain, Instant::now().into());
        let was_up = locked.is_up(&server);
        let kind = if is_plain { DialKind::Plain } else { DialKind::Handshake };
        Self {
            roster: roster.clone(),
            server,
            kind,
            is_accepted: true,
            was_up,
            stage: Stage::Landed,
        }
    }

    /// Records that the hello is about to be written, and calls `revise` under the same lock.
    pub(crate) fn greet<T>(&mut self, revise: impl FnOnce(&Address, &Roster<Address>) -> T) -> T {
        let mut roster = self.roster.lock();
        roster.connecting(&self.server, false);
        self.stage = Stage::Dialing;
        revise(&self.server, &roster)
    }

    /// Records a welcome, and the count in it.
    pub(crate) fn welcomed(&mut self, count: Count) {
        self.heard(count, Stage::Landed);
    }

    /// Records the count that came with a seat, and returns the seat's load.
    pub(crate) fn seated(&mut self, count: Count) -> f64 {
        self.heard(count, Stage::Dialing);
        count.seat() + self.roster.lock().load_beyond_count(&self.server)
    }

    /// Records a refusal, and the count in it.
    pub(crate) fn refused(&mut self, count: Count) {
        self.heard(count, Stage::Refused);
    }

    /// Records that a plain server has accepted the dial that `began` then. Only a probe has not `landed`.
    pub(crate) fn connected(&mut self, began: Instant, landed: bool) {
        let mut roster = self.roster.lock();
        let now = Instant::now().into();
        roster.shook_hands(&self.server, began.elapsed(), now);
        roster.reached(&self.server, now);
        if landed {
            roster.landed(&self.server, now);
            self.stage = Stage::Landed;
        }
    }

    /// Takes in that the roster has been told of the connection's end already, so that dropping this does nothing.
    pub(crate) fn forget(&mut self) {
        self.stage = Stage::Refused;
    }

    fn heard(&mut self, count: Count, stage: Stage) {
        let mut roster = self.roster.lock();
        let now = Instant::now().into();
        match stage {
            Stage::Landed => roster.landed(&self.server, now),
            Stage::Refused => roster.gave_up(&self.server),
            Stage::Connecting | Stage::Dialing => {}
        }
        self.stage = stage;
        roster.heard(&self.server, count, now);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.stage == Stage::Refused {
            return;
        }
        let mut roster = self.roster.lock();
        match self.stage {
            Stage::Connecting => {
                roster.connecting(&self.server, false);
                roster.gave_up(&self.server);
            }
            Stage::Dialing => roster.gave_up(&self.server),
            Stage::Landed => roster.closed(&self.server, Instant::now().into()),
            Stage::Refused => {}
        }
    }
}
