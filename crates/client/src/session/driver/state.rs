//! The states of a session. `docs/architecture.md` has them as a diagram.

use std::pin::Pin;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, Sleep};
use zklb_balance::{Offer, Pick};
use zklb_registry::Address;

use crate::discovery::roster::Wakeup;
use crate::error::{CallError, ConnectError, Loss};
use crate::placement::OwnObstacle;
use crate::placement::claim::Claim;
use crate::placement::dial::{Placed, Seat};

pub(super) type Timer = Pin<Box<Sleep>>;
pub(super) type SeatSearch = BoxFuture<'static, Option<Seat>>;

/// Where a session stands with its server. Large fields are boxed, so that an idle session stays small.
pub(super) enum State {
    /// It sends requests to its server.
    Serving(Box<Connection>),
    /// It still sends, and looks for a seat on another server.
    Seeking {
        connection: Box<Connection>,
        motive: Motive,
        pick: Box<Pick<Address>>,
        search: SeatSearch,
    },
    /// It holds new requests back, and waits for the replies to the others. At `expiry` an ordered session
    /// gives the seat back, and a concurrent one waits no longer.
    Flushing {
        connection: Box<Connection>,
        motive: Motive,
        pick: Box<Pick<Address>>,
        seat: Option<Box<Seat>>,
        expiry: Timer,
    },
    /// The replies came too late for its seat, and it looks for another.
    Reseating { connection: Box<Connection>, motive: Motive, search: SeatSearch },
    /// It has said that it leaves, and waits for the goodbye that follows the handler's last state.
    Leaving { connection: Box<Connection>, seat: Box<Seat>, deadline: Option<Timer> },
    /// It has been let go, and waits for the welcome of the server with its seat.
    Joining { old: Box<Claim>, welcome: BoxFuture<'static, Result<Placed, ConnectError>> },
    /// It has lost its server, and looks for any other.
    Reconnecting(Box<Outage>),
    /// A server has closed or denied it, for this cause. Only stragglers are left to wait for.
    Ending(Box<CallError>),
}

/// What a state makes of being polled.
pub(super) enum Step {
    /// Nothing more can be done until the task is woken.
    Wait(State),
    Next(State),
    /// The application is done with the session.
    Closed,
}

/// Why a session moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Motive {
    /// Its server has asked it to.
    Offered,
    /// Its zone, its key or a breaker that has closed again would have it elsewhere.
    Returning,
    /// Its server's breaker is open.
    Fleeing,
}

/// A server, and all that holds only while the session is on it.
pub(super) struct Connection {
    pub(super) placed: Placed,
    /// An offer that has yet to be taken up.
    pub(super) offer: Option<Offer>,
    /// Where the request ends that the server has dropped half done, or 0.
    pub(super) cut_off: u64,
    /// When to ask the roster's advice again. `None` is now.
    pub(super) wakeup: Option<Wakeup>,
    /// Set while the server's breaker is open, and no other server has room.
    pub(super) stranded: bool,
    /// Set once the handler has left a state, even an empty one.
    pub(super) has_left_state: bool,
    /// Why the server has been told to make no more offers.
    pub(super) tie: Option<Tie>,
}

/// What keeps a session from moving for the sake of balance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tie {
    /// The client's policy would bring it back.
    Policy,
    /// A move would take a slow call's pushes and state from it.
    SlowCall,
}

impl Connection {
    pub(super) fn new(placed: Placed) -> Box<Self> {
        Box::new(Self {
            placed,
            offer: None,
            cut_off: 0,
            wakeup: None,
            stranded: false,
            has_left_state: false,
            tie: None,
        })
    }

    pub(super) fn server(&self) -> &Address {
        &self.placed.claim.server
    }
}

/// A time without a server.
pub(super) struct Outage {
    pub(super) lost: Address,
    pub(super) cause: Loss,
    pub(super) noticed: Instant,
    pub(super) search: BoxFuture<'static, Result<Placed, ConnectError>>,
    pub(super) obstacle: Arc<OwnObstacle>,
    /// From this time on, calls fail whenever searches do.
    pub(super) connect_timeout: Timer,
}
