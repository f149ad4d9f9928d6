//! The server's side of the handshake.
//!
//! After any TLS, the client sends a hello. The server checks it, and counts the connection if its load is at or under
//! the hello's ceiling. Published counts are always a little old, so this check is what keeps clients from all choosing
//! the same server. The answer is a welcome, or first a seat: a reservation that counts against the cap, but reaches no
//! handler until the client keeps it.
//!
//! Nothing is counted before TLS and a valid hello. The whole handshake, the wait for a keep included, must end within
//! the hello timeout. On a [`spare`] connection, that time begins with the second hello.

use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;
use zklb_balance::Count;
use zklb_log::access::Arrival;
use zklb_net::sys::{Transport, has_hung_up};
use zklb_registry::Protocol;
use zklb_wire::{
    Ask, Capabilities, Feature, Frame, HEARTBEATS, Hello, Link, LinkError, Reason, Role,
};

use super::accept::Incoming;
use super::origin::origin_across;
use super::pending::PendingSlot;
use super::{spare, tls};
use crate::builder::Builder;
use crate::state::State;
use crate::state::counter::{Counted, Standing};
use crate::state::keys::Location;
use crate::state::metrics::Event;
use crate::state::term::Term;

/// How long a client that may be sending has to read the server's last frame and hang up.
const LINGER: Duration = Duration::from_secs(1);

/// Why a connection is refused: the reason for programs, and a message for people.
pub(crate) struct Refusal(pub(crate) Reason, pub(crate) String);

/// An admitted connection's place in its server's count, and the leader's term that it belongs to.
#[derive(Debug)]
pub(crate) struct Admission {
    pub(crate) counted: Counted,
    pub(crate) term: Option<Term>,
    /// Whether its client prefers this server's zone.
    pub(crate) prefers_zone: bool,
}

/// A hello that has passed every check, with what is known of its client.
pub(crate) struct VerifiedHello<'a> {
    pub(crate) hello: &'a Hello,
    pub(crate) credentials: Bytes,
    pub(crate) peer: SocketAddr,
    /// When the client connected or, on a spare connection, sent this hello.
    pub(crate) arrived_at: std::time::Instant,
    pub(crate) certificate: Option<&'a [u8]>,
    pub(crate) term: Option<u64>,
    /// Whether the client has hung up already.
    pub(crate) is_abandoned: bool,
}

/// The result of opening a session or a stream: what will serve it, and the capabilities to name in its welcome.
pub(crate) struct Opened<T> {
    pub(crate) server: T,
    pub(crate) capabilities: Capabilities,
}

/// How long it takes to set up what serves a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Setup {
    /// The setup does not wait for anything.
    Quick,
    /// The setup may wait, as a login does. A client would take a late welcome for a sign of a sick server, and ask
    /// other servers too. So it gets a seat at once, and the setup begins when it keeps that.
    Slow,
}

/// All that a client has said by the time that it waits for its welcome.
struct Greeting {
    hello: Box<Hello>,
    credentials: Bytes,
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        let message = match reason {
            Reason::AboveCeiling => "the load is above the ceiling",
            Reason::Full => "the server is full",
            Reason::Draining => "the server is draining",
            Reason::NotLeader => "the server is not the leader",
            Reason::Down => "the server's program is down",
            _ => "the server could not open a session",
        };
        Self(reason, message.into())
    }
}

impl From<LinkError> for Refusal {
    fn from(error: LinkError) -> Self {
        Self(Reason::BadHello, error.to_string())
    }
}

/// Admits a connection by its hello, and queues its welcome. `open` makes what will serve the connection, and has the
/// last chance to refuse it. Returns `None` after a refusal, which it has sent and counted.
pub(crate) async fn shake_hands<T, Opening: Future<Output = Result<Opened<T>, Refusal>>>(
    Incoming { socket, mut arrival, mut slot }: Incoming,
    state: &State,
    setup: Setup,
    open: impl FnOnce(VerifiedHello<'_>) -> Opening,
) -> Option<(Link<Transport>, Admission, Opened<T>)> {
    let config = &state.config;
    let mut deadline = pin!(out_of_time(state));
    let peer = arrival.client;
    let secured = in_time(tls::secure(socket, arrival, state), &slot, deadline.as_mut()).await;
    let secured = secured.inspect_err(|it| state.note_refusal(arrival, it.0)).ok()??;
    let mut link = Link::new(secured, config.max_hello);
    let mut first = in_time(link.recv(), &slot, deadline.as_mut()).await.and_then(|it| Ok(it?));
    if let Some(_place) = first.as_ref().ok().and_then(|first| spare::grant(first, state)) {
        // Boxed, so that other handshakes do not carry its state.
        let (renewed, used) = Box::pin(slot.vacate_during(spare::hold(link, state))).await;
        let hello;
        (link, hello) = used?;
        (slot, first) = (renewed, Ok(hello));
        arrival.at = Instant::now().into();
        deadline.set(out_of_time(state));
    }
    let is_sending =
        matches!(&first, Ok(Frame::Hello(it)) if it.capabilities.has(Feature::EarlyData));
    let mut logged_client = Some(peer);
    let handshake = async {
        let (Greeting { hello, credentials }, counted, count) =
            admit(first?, &mut link, slot, state, setup, peer, &mut logged_client).await?;
        let term = state.current_term()?;
        let certificate = link.stream().peer_certificate();
        let number = term.as_ref().map(|term| term.leadership.term());
        let is_abandoned = has_hung_up(link.stream().socket());
        let verified = VerifiedHello {
            hello: &hello,
            credentials,
            peer,
            arrived_at: arrival.at,
            certificate,
            term: number,
            is_abandoned,
        };
        let opened = open(verified).await?;
        let max_payload = config.max_frame as u32;
        link.queue(Frame::Welcome { count, max_payload, capabilities: opened.capabilities });
        if hello.stream.is_none() {
            link.open(Role::Server, hello.heartbeat, config.max_frame, state.started);
        }
        if hello.key.as_ref().is_none_or(|key| !key.is_handover) {
            state.metrics.record(Event::Opened);
        }
        let prefers_zone = state.is_in_zone(&hello.zone);
        Ok((Admission { counted, term, prefers_zone }, opened))
    };
    let outcome = tokio::select! {
        biased;
        outcome = handshake => outcome,
        refusal = deadline => Err(refusal),
    };
    match outcome {
        Ok((admission, opened)) => Some((link, admission, opened)),
        Err(Refusal(reason, message)) => {
            debug!("refusing {peer}: {message:?}");
            if let Some(client) = logged_client {
                state.note_refusal(Arrival { client, ..arrival }, reason);
            }
            let refusal = Frame::Refusal { reason, count: state.counter.count(), message };
            match is_sending {
                true => Box::pin(send_last(link, refusal)).await,
                false => _ = timeout(state.settings().hello_timeout, link.send(refusal)).await,
            }
            None
        }
    }
}

/// Ends a connection with `frame`. Closing it with input unread would reset it, and the frame could then be lost.
pub(super) async fn send_last(mut link: Link<Transport>, frame: Frame) {
    let end = async {
        link.send(frame).await?;
        Ok::<_, LinkError>(link.linger().await?)
    };
    let _ = timeout(LINGER, end).await;
}

/// Ends with a refusal when a connection has taken too long to be admitted, or the server begins to stop.
pub(crate) async fn out_of_time(state: &State) -> Refusal {
    let limit = state.settings().hello_timeout;
    match state.stopping.run_until_cancelled(sleep(limit)).await {
        Some(()) => Refusal(Reason::BadHello, format!("no handshake within {limit:?}")),
        None => Reason::Draining.into(),
    }
}

/// Runs one `step` of a handshake, unless its time runs out, or it is evicted to make room for a newer connection.
pub(crate) async fn in_time<T>(
    step: impl Future<Output = T>,
    slot: &PendingSlot,
    out_of_time: Pin<&mut impl Future<Output = Refusal>>,
) -> Result<T, Refusal> {
    tokio::select! {
        biased;
        done = slot.unless_evicted(step) => done.ok_or_else(evicted),
        refusal = out_of_time => Err(refusal),
    }
}

fn evicted() -> Refusal {
    Refusal(Reason::BadHello, "no hello in time, and others are waiting".into())
}

/// Checks the `first` frame, counts the connection, and waits for the keep if it gives a seat.
///
/// It updates `logged_client`, which is the client that a refusal would be logged against. For a stream that is the
/// listener's own client. It is `None` for a peer that only asks for the count or gives a seat back, since that is no
/// refusal of anybody.
async fn admit(
    first: Frame,
    link: &mut Link<Transport>,
    slot: PendingSlot,
    state: &State,
    setup: Setup,
    peer: SocketAddr,
    logged_client: &mut Option<SocketAddr>,
) -> Result<(Greeting, Counted, Count), Refusal> {
    let Frame::Hello(mut hello) = first else {
        return Err(Refusal(Reason::BadHello, "the first frame must be a hello".into()));
    };
    if let Some(origin) = &mut hello.stream {
        let local = link.stream().socket().local_addr().unwrap_or(peer);
        *origin = origin_across(*origin, peer, local);
    }
    *logged_client =
        hello.stream.map(|it| it.source).or(*logged_client).filter(|_| hello.ask != Ask::COUNT);
    check_hello(&hello, &state.config)?;
    state.current_term()?;
    let (counted, count) =
        slot.unless_evicted(count_in(&hello, state)).await.ok_or_else(evicted)??;
    // The pending slot is freed only now, so that the connection is either pending or counted at every moment.
    drop(slot);
    let capabilities = hello.capabilities;
    let seats_first = setup == Setup::Slow && capabilities.has(Feature::SeatFirst);
    let mut greeting = Greeting { hello, credentials: Bytes::new() };
    if matches!(greeting.hello.ask, Ask::Session { .. }) && !seats_first {
        return Ok((greeting, counted, count));
    }
    link.queue(Frame::Seat { count, capabilities: capabilities.answer(None) });
    let mut answer = link.recv().await;
    if let Ok(Frame::Credentials(credentials)) = answer {
        greeting.credentials = credentials;
        answer = link.recv().await;
    }
    *logged_client = logged_client.filter(|_| answer.is_ok());
    let Frame::Keep { state: carried } = answer? else {
        return Err(Refusal(Reason::BadHello, "a seat must be kept or given back".into()));
    };
    greeting.hello.state = carried;
    Ok((greeting, counted, state.counter.count()))
}

/// Counts the connection in, unless it belongs on the owner of its key or the server will not take it.
async fn count_in(hello: &Hello, state: &State) -> Result<(Counted, Count), Refusal> {
    let location = match hello.key.as_ref().filter(|key| !key.is_handover).zip(state.keys()) {
        Some((key, keys)) => keys.locate(key, hello.session).await,
        None => Location::Nowhere,
    };
    match location {
        Location::Nowhere if hello.capabilities.has(Feature::Guess) => {
            Ok(state.admit(state.check_guess(hello.ask))?)
        }
        Location::Nowhere => Ok(state.admit(hello.ask)?),
        Location::Here => Ok(state.admit_to_key()?),
        Location::Expected => Ok((state.counter.count_as(Standing::Load), state.counter.count())),
        Location::Elsewhere(owner) => Err(Refusal(Reason::Redirect, owner.to_string())),
        Location::Unknown => {
            Err(Refusal(Reason::Other, "the server cannot tell yet who owns the key".into()))
        }
    }
}

/// Checks the hello's heartbeat, and that it is meant for this service and this kind of server.
pub(super) fn check_hello(hello: &Hello, config: &Builder) -> Result<(), Refusal> {
    if !HEARTBEATS.contains(&hello.heartbeat) {
        return Err(Refusal(Reason::BadHello, format!("the heartbeat must be in {HEARTBEATS:?}")));
    }
    // An address that a client remembers may since have passed to another service.
    let ours = config.service.as_ref().map(|service| service.name());
    let mismatch = match (ours, config.protocol, hello.stream) {
        (Some(ours), ..) if !hello.service.is_empty() && hello.service != ours => {
            format!("this is a server of {ours}")
        }
        (_, Protocol::Framed, Some(_)) => "this server takes framed sessions, not plain TCP".into(),
        (_, Protocol::Stream, None) if hello.ask != Ask::COUNT => {
            "this server takes plain TCP from \"client-runner --listen\", not framed sessions"
                .into()
        }
        _ => return Ok(()),
    };
    Err(Refusal(Reason::WrongService, mismatch))
}
