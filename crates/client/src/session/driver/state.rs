//! The states of a session.
//!
//! | From | When | To |
//! |---|---|---|
//! | `Serving` | The server offers a move, or the session's zone, key or breaker calls for one. | `Seeking` |
//! | `Seeking` | Another server gives a seat. | `Flushing` |
//! | `Flushing` | The last reply has come, or only slow calls are left. | `Leaving` |
//! | `Flushing` | The last reply has come, but the seat has been given back. | `Reseating` |
//! | `Reseating` | Another server gives a seat. | `Leaving` |
//! | `Seeking`, `Reseating` | There is no seat. | `Serving` |
//! | `Flushing` | The replies are too slow, and the session need not go. | `Serving` |
//! | `Leaving` | The old server says goodbye. | `Joining` |
//! | `Joining`, `Reconnecting` | A server welcomes the session. | `Serving` |
//! | `Serving` | The server has handed the session's key over. | `Reconnecting` |
//! | `Joining`, or any state with a connection | The server is lost. | `Reconnecting` |
//! | Any state | A server closes or denies the session. | `Ending` |
//!
//! Requests are sent in `Serving` and `Seeking`, and wait in the other states. Stragglers are followed in all states.

use std::pin::Pin;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, Sleep};
use zklb_balance::{Offer, Pick};
use zklb_registry::Address;

use crate::discovery::roster::Wakeup;
use crate::error::{CallError, ConnectError, Loss};
use crate::placement::OwnError;
use crate::placement::claim::Claim;
use crate::placement::dial::{Placed, Seat};

pub(super) type Timer = Pin<Box<Sleep>>;
pub(super) type SeatSearch = BoxFuture<'static, Option<Seat>>;

/// The state of a session. Large fields are boxed, so that an idle session stays small.
pub(super) enum State {
    /// The session sends requests to its server.
    Serving(Box<Connection>),
    /// The session still sends requests, and looks for a seat on another server.
    Seeking {
        connection: Box<Connection>,
        cause: MoveCause,
        pick: Box<Pick<Address>>,
        search: SeatSearch,
    },
    /// The session holds new requests back, and waits for the replies to the others. At `expiry` an ordered session
    /// gives the seat back, and a concurrent one stops waiting.
    Flushing {
        connection: Box<Connection>,
        cause: MoveCause,
        pick: Box<Pick<Address>>,
        seat: Option<Box<Seat>>,
        expiry: Timer,
    },
    /// The replies came after the seat was given back, so the session looks for another seat.
    Reseating { connection: Box<Connection>, cause: MoveCause, search: SeatSearch },
    /// The session has sent a leave, and waits for the goodbye that follows the handler's last state.
    Leaving { connection: Box<Connection>, seat: Box<Seat>, deadline: Option<Timer> },
    /// The old server has said goodbye, and the session waits for the welcome of the server that holds its seat.
    Joining { old: Box<Claim>, welcome: BoxFuture<'static, Result<Placed, ConnectError>> },
    /// The session has lost its server and looks for any other, or follows its key.
    Reconnecting(Box<Outage>),
    /// A server has closed or denied the session, with this error. Only stragglers are left to wait for.
    Ending(Box<CallError>),
}

/// The result of polling a state.
pub(super) enum Step {
    /// Nothing more can be done until the task is woken.
    Wait(State),
    Next(State),
    /// The application is done with the session.
    Closed,
}

/// Why a session moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MoveCause {
    /// The server has offered a move.
    Offered,
    /// The session belongs elsewhere: in its own zone, on its key's server, or on a server whose breaker has closed
    /// again.
    Affinity,
    /// The server's breaker is open.
    BreakerOpen,
}

/// The connection to a server, and the state that lasts only as long as it does.
pub(super) struct Connection {
    pub(super) placed: Placed,
    /// An offer that the session has yet to act on.
    pub(super) offer: Option<Offer>,
    /// The position in the stream at which the request ends that the server has dropped half done, or 0 if there is
    /// none.
    pub(super) cut_off: u64,
    /// Ready when the roster should be asked again whether the session should move. `None` means at once.
    pub(super) wakeup: Option<Wakeup>,
    /// Set while the server's breaker is open, and no other server has room.
    pub(super) stranded: bool,
    /// Where the session's key has gone, once the server has said so.
    pub(super) next_owner: Option<Address>,
    /// Set once the handler has left a state, even an empty one.
    pub(super) has_left_state: bool,
    /// Why the server has been told to make no more offers.
    pub(super) bound_by: Option<BoundBy>,
}

/// What keeps a session from moving for the sake of balance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BoundBy {
    /// The client's policy would bring the session back to this server.
    Policy,
    /// A slow call is running, whose handler could no longer push or leave state after a move.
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
            next_owner: None,
            has_left_state: false,
            bound_by: None,
        })
    }

    pub(super) fn server(&self) -> &Address {
        &self.placed.claim.server
    }
}

/// A failover, or a move after the session's key, that is under way.
pub(super) struct Outage {
    pub(super) lost: Address,
    /// `None` if the session follows its key.
    pub(super) cause: Option<Loss>,
    pub(super) noticed: Instant,
    pub(super) search: BoxFuture<'static, Result<Placed, ConnectError>>,
    pub(super) last_error: Arc<OwnError>,
    /// From this time on, calls fail whenever searches do.
    pub(super) connect_timeout: Timer,
}
