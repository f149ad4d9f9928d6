//! Admitting a connection: after its hello or, on a plain server, as it is. Nothing is counted before TLS
//! and a valid hello.

use std::net::SocketAddr;
use std::pin::{Pin, pin};

use bytes::Bytes;
use tokio::time::{sleep, timeout};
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
use super::tls;
use crate::builder::Builder;
use crate::state::State;
use crate::state::counter::Counted;
use crate::state::metrics::Event;
use crate::state::term::Term;

pub(crate) struct Refusal(pub(crate) Reason, pub(crate) String);

/// What an admitted connection holds of its server.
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
    pub(crate) certificate: Option<&'a [u8]>,
    pub(crate) term: Option<u64>,
    /// Whether the client has hung up already.
    pub(crate) is_abandoned: bool,
}

/// What is to serve a connection, and the terms of its welcome.
pub(crate) struct Opened<T> {
    pub(crate) server: T,
    pub(crate) capabilities: Capabilities,
}

/// How long it takes to make what serves a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    Prompt,
    /// A client would take a late welcome for a sick server, and ask others too. So it gets a seat first.
    Slow,
}

/// All that a client has said by the time that it waits for its welcome.
struct Application {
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

/// Admits a connection by its hello, and queues its welcome. `open` makes what is to serve it, and has the last
/// chance to refuse it.
pub(crate) async fn shake_hands<T, Opening: Future<Output = Result<Opened<T>, Refusal>>>(
    Incoming { socket, arrival, slot }: Incoming,
    state: &State,
    pace: Pace,
    open: impl FnOnce(VerifiedHello<'_>) -> Opening,
) -> Option<(Link<Transport>, Admission, Opened<T>)> {
    let config = &state.config;
    let mut out_of_time = pin!(out_of_time(state));
    let peer = arrival.client;
    let secured = in_time(tls::secure(socket, arrival, state), &slot, out_of_time.as_mut()).await;
    let secured = secured.inspect_err(|it| state.note_refusal(arrival, it.0)).ok()??;
    let mut link = Link::new(secured, config.max_hello);
    let mut applicant = Some(peer);
    let handshake = async {
        let (Application { hello, credentials }, counted, count) =
            admit(&mut link, slot, state, pace, peer, &mut applicant).await?;
        let term = state.current_term()?;
        let certificate = link.stream().peer_certificate();
        let number = term.as_ref().map(|term| term.leadership.term());
        let is_abandoned = has_hung_up(link.stream().socket());
        let verified = VerifiedHello {
            hello: &hello,
            credentials,
            peer,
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
        let prefers_zone =
            config.zone.as_ref().is_some_and(|zone| *zone == hello.zone && !zone.is_empty());
        Ok((Admission { counted, term, prefers_zone }, opened))
    };
    let outcome = tokio::select! {
        biased;
        outcome = handshake => outcome,
        refusal = out_of_time => Err(refusal),
    };
    match outcome {
        Ok((admission, opened)) => {
            state.metrics.record(Event::Opened);
            Some((link, admission, opened))
        }
        Err(Refusal(reason, message)) => {
            debug!("refusing {peer}: {message:?}");
            if let Some(client) = applicant {
                state.note_refusal(Arrival { client, ..arrival }, reason);
            }
            let refusal = Frame::Refusal { reason, count: state.counter.count(), message };
            let _ = timeout(state.settings().hello_timeout, link.send(refusal)).await;
            None
        }
    }
}

/// Ends when a connection has taken too long to be admitted, or the server takes no more.
pub(crate) async fn out_of_time(state: &State) -> Refusal {
    let limit = state.settings().hello_timeout;
    match state.stopping.run_until_cancelled(sleep(limit)).await {
        Some(()) => Refusal(Reason::BadHello, format!("no handshake within {limit:?}")),
        None => Reason::Draining.into(),
    }
}

/// Runs a `step` of the handshake, unless its time runs out or its place is needed.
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

/// Keeps in `applicant` whom a refusal would turn away. A peer that only asks for the count, or gives a seat back, is
/// nobody, and a listener speaks for its own client.
async fn admit(
    link: &mut Link<Transport>,
    slot: PendingSlot,
    state: &State,
    pace: Pace,
    peer: SocketAddr,
    applicant: &mut Option<SocketAddr>,
) -> Result<(Application, Counted, Count), Refusal> {
    let first = slot.unless_evicted(link.recv()).await.ok_or_else(evicted)??;
    let Frame::Hello(mut hello) = first else {
        return Err(Refusal(Reason::BadHello, "the first frame must be a hello".into()));
    };
    if let Some(origin) = &mut hello.stream {
        let local = link.stream().socket().local_addr().unwrap_or(peer);
        *origin = origin_across(*origin, peer, local);
    }
    *applicant =
        hello.stream.map(|it| it.source).or(*applicant).filter(|_| hello.ask != Ask::COUNT);
    vet(&hello, &state.config)?;
    state.current_term()?;
    let (counted, count) = state.counter.admit(hello.ask)?;
    // Only now, so that the connection is pending or counted at every moment.
    drop(slot);
    let capabilities = hello.capabilities;
    let seats_first = pace == Pace::Slow && capabilities.has(Feature::SeatFirst);
    let mut application = Application { hello, credentials: Bytes::new() };
    if matches!(application.hello.ask, Ask::Session { .. }) && !seats_first {
        return Ok((application, counted, count));
    }
    link.queue(Frame::Seat { count, capabilities: capabilities.answer(None) });
    let mut answer = link.recv().await;
    if let Ok(Frame::Credentials(credentials)) = answer {
        application.credentials = credentials;
        answer = link.recv().await;
    }
    *applicant = applicant.filter(|_| answer.is_ok());
    let Frame::Keep { state: carried } = answer? else {
        return Err(Refusal(Reason::BadHello, "a seat must be kept or given back".into()));
    };
    application.hello.state = carried;
    Ok((application, counted, state.counter.count()))
}

fn vet(hello: &Hello, config: &Builder) -> Result<(), Refusal> {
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
