//! From an accepted socket to a session, or to a refusal. Nothing is counted before a valid hello.

use std::pin::pin;

use tokio::time::{sleep, timeout};
use tracing::debug;
use zklb_registry::Protocol;
use zklb_tls::Transport;
use zklb_wire::{Ask, Count, Frame, HEARTBEATS, Hello, Link, LinkError, Origin, Reason, Role};

use crate::accept::Caller;
use crate::builder::Builder;
use crate::gate;
use crate::lobby::Place;
use crate::roll::Enrolled;
use crate::session::{Mailbox, Session};
use crate::shared::Shared;
use crate::tally::Counted;
use crate::term::Term;

pub(crate) struct Refusal(pub(crate) Reason, pub(crate) String);

/// A connection whose welcome is queued.
pub(crate) struct Admitted {
    pub(crate) link: Link<Transport>,
    pub(crate) place: (Enrolled, Counted),
    pub(crate) mailbox: Mailbox,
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

/// `open` makes what is to serve the connection, and has the last chance to refuse it.
pub(crate) async fn shake_hands<T, Opening: Future<Output = Result<T, Refusal>>>(
    Caller { socket, peer, place }: Caller,
    shared: &Shared,
    open: impl FnOnce(Session, Option<Origin>) -> Opening,
) -> Option<(Admitted, T, Option<Term>)> {
    let Shared { settings, tally, stopping, .. } = shared;
    let (limit, mut wanted) = (shared.tuning().hello_timeout, true);
    let mut out_of_time = pin!(async {
        match stopping.run_until_cancelled(sleep(limit)).await {
            Some(()) => Refusal(Reason::BadHello, format!("no handshake within {limit:?}")),
            None => Reason::Draining.into(),
        }
    });
    let mut link = tokio::select! {
        biased;
        passed = place.unless_evicted(gate::pass(socket, peer, shared)) => Link::new(passed??, settings.max_hello),
        _ = &mut out_of_time => return None,
    };
    let handshake = async {
        let (hello, counted, count) = admit(&mut link, place, shared, &mut wanted).await?;
        let term = current_term(shared)?;
        let number = term.as_ref().map(|term| term.leadership.term());
        let client = (peer, link.stream().peer_certificate());
        let (session, mailbox) = Session::new(&hello, client, number, settings.max_frame);
        let opened = open(session.clone(), hello.stream).await?;
        let at_home =
            settings.zone.as_ref().is_some_and(|zone| *zone == hello.zone && !zone.is_empty());
        link.queue(Frame::Welcome { count, max_payload: settings.max_frame as u32 });
        match hello.stream {
            None => link.open(Role::Server, hello.heartbeat, settings.max_frame),
            Some(Origin { bound: true, .. }) => mailbox.declined(true),
            Some(_) => {}
        }
        Ok(((shared.roll.enrol(session, at_home), counted), mailbox, opened, term))
    };
    let outcome = tokio::select! {
        biased;
        outcome = handshake => outcome,
        refusal = out_of_time => Err(refusal),
    };
    match outcome {
        Ok((place, mailbox, opened, term)) => {
            shared.meters.get().inspect(|meters| meters.opened.inc());
            Some((Admitted { link, place, mailbox }, opened, term))
        }
        Err(Refusal(reason, message)) => {
            debug!("refusing {peer}: {message}");
            // A peer that only asks for the count, or gives a seat back, was not turned away.
            if let Some(meters) = shared.meters.get().filter(|_| wanted) {
                meters.refused(reason);
            }
            let refusal = Frame::Refusal { reason, count: tally.count(), message };
            let _ = timeout(limit, link.send(refusal)).await;
            None
        }
    }
}

async fn admit(
    link: &mut Link<Transport>,
    place: Place,
    shared: &Shared,
    wanted: &mut bool,
) -> Result<(Hello, Counted, Count), Refusal> {
    let evicted = || Refusal(Reason::BadHello, "no hello in time, and others are waiting".into());
    let first = place.unless_evicted(link.recv()).await.ok_or_else(evicted)??;
    drop(place);
    let Frame::Hello(hello) = first else {
        return Err(Refusal(Reason::BadHello, "the first frame must be a hello".into()));
    };
    *wanted = hello.ask != Ask::COUNT;
    vet(&hello, &shared.settings)?;
    current_term(shared)?;
    let (counted, count) = shared.tally.admit(hello.ask)?;
    if let Ask::Session { .. } = hello.ask {
        return Ok((hello, counted, count));
    }
    link.send(Frame::Seat(count)).await?;
    let answer = link.recv().await;
    *wanted = answer.is_ok();
    match answer? {
        Frame::Keep { state } => Ok((Hello { state, ..hello }, counted, shared.tally.count())),
        _ => Err(Refusal(Reason::BadHello, "a seat must be kept or given back".into())),
    }
}

/// `None` on a server that is not active/standby.
fn current_term(shared: &Shared) -> Result<Option<Term>, Reason> {
    let leading = || shared.term.lock().clone().filter(|term| term.leadership.is_leader());
    shared.settings.ha.then(|| leading().ok_or(Reason::NotLeader)).transpose()
}

fn vet(hello: &Hello, settings: &Builder) -> Result<(), Refusal> {
    if !HEARTBEATS.contains(&hello.heartbeat) {
        return Err(Refusal(Reason::BadHello, format!("the heartbeat must be in {HEARTBEATS:?}")));
    }
    // An address that a client remembers may since have passed to another service.
    let ours = settings.service.as_ref().map(|service| service.name());
    let mismatch = match (ours, settings.protocol, hello.stream) {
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
