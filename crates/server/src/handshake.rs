//! From an accepted socket to a session, or to a refusal. Nothing is counted before a valid hello.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::time::timeout;
use tracing::debug;
use zklb_wire::{Ask, Count, Frame, HEARTBEATS, Hello, Link, LinkError, Reason, Role};

use crate::connection::Connection;
use crate::handler::Handler;
use crate::session::Session;
use crate::shared::Shared;
use crate::tally::Counted;
use crate::term::Term;

struct Refusal(Reason, String);

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        let message = match reason {
            Reason::AboveCeiling => "the load is above the ceiling",
            Reason::Full => "the server is full",
            Reason::Draining => "the server is draining",
            Reason::NotLeader => "the server is not the leader",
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

/// The whole life of one connection.
pub(crate) async fn greet<H: Handler>(
    stream: TcpStream,
    peer: SocketAddr,
    shared: Arc<Shared>,
    new_handler: Arc<impl Fn(Session) -> H>,
) {
    // Boxed, so that an idle session carries neither the handshake's state nor that of a term.
    let opened = Box::pin(open(stream, peer, &shared, new_handler)).await;
    let Some((connection, handler, term)) = opened else { return };
    match term {
        None => connection.serve(handler, &shared).await,
        Some(term) => Box::pin(term.confine(connection.serve(handler, &shared))).await,
    }
}

async fn open<H>(
    stream: TcpStream,
    peer: SocketAddr,
    shared: &Shared,
    new_handler: Arc<impl Fn(Session) -> H>,
) -> Option<(Box<Connection>, H, Option<Term>)> {
    let Shared { settings, tally, stopping, .. } = shared;
    let mut link = Link::new(stream, settings.max_hello);
    let (limit, mut wanted) = (shared.tuning().hello_timeout, true);
    let admitted = match stopping
        .run_until_cancelled(timeout(limit, admit(&mut link, shared, &mut wanted)))
        .await
    {
        Some(Ok(admitted)) => admitted,
        Some(Err(_)) => Err(Refusal(Reason::BadHello, format!("no handshake within {limit:?}"))),
        None => Err(Reason::Draining.into()),
    };
    let opened = admitted.and_then(|(hello, counted, count)| {
        let term = current_term(shared)?;
        let number = term.as_ref().map(|term| term.leadership.term());
        let (session, mailbox) = Session::new(&hello, peer, number, settings.max_frame);
        let at_home =
            settings.zone.as_ref().is_some_and(|zone| *zone == hello.zone && !zone.is_empty());
        let enrolled = shared.roll.enrol(session.clone(), at_home);
        let handler =
            catch_unwind(AssertUnwindSafe(|| new_handler(session))).map_err(|_| Reason::Other)?;
        link.queue(Frame::Welcome { count, max_payload: settings.max_frame as u32 });
        link.open(Role::Server, hello.heartbeat, settings.max_frame);
        Ok((mailbox, (enrolled, counted), handler, term))
    });
    match opened {
        Ok((mailbox, place, handler, term)) => {
            shared.meters.get().inspect(|meters| meters.opened.inc());
            Some((Connection::new(link, mailbox, place, stopping), handler, term))
        }
        Err(Refusal(reason, message)) => {
            debug!("refusing {peer}: {message}");
            // A peer that only asks for the count, or gives a seat back, was not turned away.
            if let Some(meters) = shared.meters.get().filter(|_| wanted) {
                meters.refusals.with_label_values(&[reason.name()]).inc();
            }
            let refusal = Frame::Refusal { reason, count: tally.count(), message };
            let _ = timeout(limit, link.send(refusal)).await;
            None
        }
    }
}

async fn admit(
    link: &mut Link<TcpStream>,
    shared: &Shared,
    wanted: &mut bool,
) -> Result<(Hello, Counted, Count), Refusal> {
    let Frame::Hello(hello) = link.recv().await? else {
        return Err(Refusal(Reason::BadHello, "the first frame must be a hello".into()));
    };
    *wanted = hello.ask != Ask::COUNT;
    vet(&hello, shared.settings.service.as_ref().map(|service| service.name()))?;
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

fn vet(hello: &Hello, service: Option<&str>) -> Result<(), Refusal> {
    if !HEARTBEATS.contains(&hello.heartbeat) {
        return Err(Refusal(Reason::BadHello, format!("the heartbeat must be in {HEARTBEATS:?}")));
    }
    // An address that a client remembers may since have passed to another service.
    match service {
        Some(ours) if !hello.service.is_empty() && hello.service != ours => {
            Err(Refusal(Reason::WrongService, format!("this is a server of {ours}")))
        }
        _ => Ok(()),
    }
}
