//! Our share of a server's count in the roster: a dial at first, then a session.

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
    /// Whether the server was listed as up when it was chosen.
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
        let stage = if kind == DialKind::Handshake { Stage::Connecting } else { Stage::Dialing };
        if stage == Stage::Connecting {
            locked.connecting(&server, true);
        }
        let was_up = locked.is_up(&server);
        Self { roster: roster.clone(), server, kind, is_accepted: false, was_up, stage }
    }

    /// For a stream that another process has opened.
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

    /// Its hello is about to be written. Returns what `revise` makes of the roster at this moment.
    pub(crate) fn greet<T>(&mut self, revise: impl FnOnce(&Address, &Roster<Address>) -> T) -> T {
        let mut roster = self.roster.lock();
        roster.connecting(&self.server, false);
        self.stage = Stage::Dialing;
        revise(&self.server, &roster)
    }

    /// The server has told its count in a welcome.
    pub(crate) fn welcomed(&mut self, count: Count) {
        self.heard(count, Stage::Landed);
    }

    /// The server has told its count with a seat, whose load this returns.
    pub(crate) fn seated(&mut self, count: Count) -> f64 {
        self.heard(count, Stage::Dialing).seat()
    }

    /// The server has told its count in a refusal.
    pub(crate) fn refused(&mut self, count: Count, is_probe: bool) {
        let count = self.heard(count, Stage::Refused);
        if !is_probe {
            self.roster.lock().turned_away(&self.server, count);
        }
    }

    /// A plain server has accepted the dial that was made when it `began`.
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

    fn heard(&mut self, count: Count, stage: Stage) -> Count {
        let mut roster = self.roster.lock();
        let now = Instant::now().into();
        match stage {
            Stage::Landed => roster.landed(&self.server, now),
            Stage::Refused => roster.gave_up(&self.server),
            Stage::Connecting | Stage::Dialing => {}
        }
        self.stage = stage;
        roster.heard(&self.server, count, now);
        count
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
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
