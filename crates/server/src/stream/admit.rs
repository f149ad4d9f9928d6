//! The task behind a stream. It admits the connection, passes it to the handler, and later cuts it off if it must.

use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;
use tracing::debug;
use zklb_log::access::{self, Arrival, Connection, Ending, Peer};
use zklb_log::warn;
use zklb_net::canonical;
use zklb_net::sys::{TcpStream, Transport, has_only_hung_up, reset_on_close};
use zklb_registry::Protocol;
use zklb_wire::{Ask, Capabilities, Feature, Origin, Reason};

use super::guard::StreamGuard;
use super::handler::{AdmittedStream, StreamHandler};
use crate::admission::accept::Incoming;
use crate::admission::handshake::{
    Admission, Opened, Refusal, Setup, VerifiedHello, in_time, out_of_time, shake_hands,
};
use crate::admission::origin::origin_across;
use crate::admission::tls;
use crate::state::State;
use crate::state::metrics::Event;
use crate::state::term::Term;

/// A client that stays silent for this long is admitted all the same.
const FIRST_BYTE_WAIT: Duration = Duration::from_millis(200);
/// A listener that has sent early data can try another server only after a refusal. So that must come before it gives
/// up, which is after 1.5 s at the soonest.
const EARLY_DATA_PREPARE: Duration = Duration::from_millis(700);

/// A stream that is ready for its handler.
struct Ready<T> {
    stream: AdmittedStream,
    prepared: T,
    term: Option<Term>,
}

/// Runs until the stream's guard is dropped. If the task ends or is aborted before that, the stream is cut off.
pub(crate) async fn run(incoming: Incoming, state: Arc<State>, handler: Arc<impl StreamHandler>) {
    // These two futures are boxed, so that the task of an idle stream does not carry their state.
    let opening = Box::pin(async {
        let Ready { stream, prepared, term } = match state.config.protocol {
            Protocol::Stream => with_hello(incoming, &state, &*handler).await?,
            _ => without_hello(incoming, &state, &*handler).await?,
        };
        let supervisor = stream.guard.supervisor();
        Some((supervisor, Box::pin(handler.serve(stream, prepared)), term))
    });
    let Some((supervisor, serve, term)) = opening.await else { return };
    let life = async {
        serve.await;
        supervisor.stream_dropped().await;
    };
    match term {
        None => life.await,
        // A standby is waiting for an active server to go, so its streams get no time to drain.
        Some(term) => {
            _ = Box::pin(state.stopping.run_until_cancelled(term.run_while_leading(life))).await
        }
    }
}

async fn with_hello<H: StreamHandler>(
    incoming: Incoming,
    state: &Arc<State>,
    handler: &H,
) -> Option<Ready<H::Prepared>> {
    let open = |VerifiedHello { hello, arrived_at, .. }: VerifiedHello<'_>| {
        let origin = hello.stream;
        let may_be_committed = hello.capabilities.has(Feature::EarlyData);
        async move {
            let origin = origin.ok_or(Reason::WrongService)?;
            let limit = if may_be_committed { EARLY_DATA_PREPARE } else { Duration::MAX };
            let prepared = timeout(limit, handler.prepare()).await;
            let prepared = prepared.unwrap_or_else(|late| Err(late.into()));
            let prepared = prepared.map_err(|error| Refusal(Reason::Down, error.to_string()))?;
            Ok(Opened {
                server: (origin, arrived_at, prepared),
                capabilities: Capabilities::default(),
            })
        }
    };
    let (mut link, admission, Opened { server: (origin, accepted_at, prepared), .. }) =
        shake_hands(incoming, state, Setup::Quick, open).await?;
    if link.flush().await.is_err() {
        handler.discard(prepared);
        let arrival = Arrival { client: origin.source, at: accepted_at };
        let attempt = Connection::unserved(state.service(), arrival);
        access::record(&attempt, Ending::Reset(Peer::Client));
        return None;
    }
    let term = admission.term.clone();
    let (transport, early_bytes) = link.into_parts();
    let guard = StreamGuard::new(admission, state, origin.bound);
    let stream = AdmittedStream { guard, transport, origin, accepted_at, early_bytes };
    Some(Ready { stream, prepared, term })
}

/// A client that sends no hello cannot be told why it is refused, so it is reset.
async fn without_hello<H: StreamHandler>(
    Incoming { socket, mut arrival, slot }: Incoming,
    state: &Arc<State>,
    handler: &H,
) -> Option<Ready<H::Prepared>> {
    let opening = open_transport(socket, &mut arrival, state, handler);
    let opened = in_time(opening, &slot, pin!(out_of_time(state))).await;
    let (transport, origin) = opened.inspect_err(|it| state.note_refusal(arrival, it.0)).ok()??;
    let refuse = |reason| {
        state.note_refusal(arrival, reason);
        reset_on_close(transport.socket());
    };
    let admission = count_in(state).inspect_err(|reason| {
        debug!("refusing {}: {}", arrival.client, Refusal::from(*reason).1);
        refuse(*reason);
    });
    let admission = admission.ok()?;
    // The slot is given up only now, so that the connection is pending or counted at every moment.
    drop(slot);
    state.metrics.record(Event::Opened);

    let prepared = timeout(state.settings().hello_timeout, handler.prepare()).await;
    let prepared = prepared.unwrap_or_else(|late| Err(late.into())).inspect_err(|error| {
        warn!("resetting the connection from {}, which cannot be served: {error}", origin.source);
        refuse(Reason::Down);
    });
    let prepared = prepared.ok()?;
    let term = admission.term.clone();
    let guard = StreamGuard::new(admission, state, false);
    let early_bytes = Bytes::new();
    let stream = AdmittedStream { guard, transport, origin, accepted_at: arrival.at, early_bytes };
    Some(Ready { stream, prepared, term })
}

/// Reads any preamble and runs any TLS handshake. If the preamble names a client, `arrival` is changed to that client.
async fn open_transport(
    mut socket: TcpStream,
    arrival: &mut Arrival,
    state: &State,
    handler: &impl StreamHandler,
) -> Option<(Transport, Origin)> {
    let source = arrival.client;
    let destination = canonical(socket.local_addr().ok()?);
    let origin = match handler.read_preamble(&mut socket).await {
        Ok(Some(named)) => origin_across(named, source, destination),
        Ok(None) => Origin { source, destination, bound: false },
        Err(error) => {
            if error.kind() == ErrorKind::InvalidData {
                warn!("refusing {source}: {error}");
                state.note_refusal(*arrival, Reason::BadHello);
            }
            return None;
        }
    };
    arrival.client = origin.source;
    if state.config.stream_protocol.is_some() && is_check_of_the_port(&socket).await {
        return None;
    }
    Some((tls::secure(socket, *arrival, state).await?, origin))
}

/// Whether the client hangs up without a byte, as a balancer's health check does. In each protocol that is followed the
/// client speaks first, so a true one costs no wait.
async fn is_check_of_the_port(socket: &TcpStream) -> bool {
    timeout(FIRST_BYTE_WAIT, has_only_hung_up(socket)).await.unwrap_or(false)
}

fn count_in(state: &State) -> Result<Admission, Reason> {
    let term = state.current_term()?;
    let (counted, _) = state.admit(Ask::ANY_LOAD)?;
    // Without a hello the client's zone is unknown. A client that prefers this zone would only come back to it, so a
    // server that has a zone assumes that all do, and levels its load within that zone.
    Ok(Admission { counted, term, prefers_zone: state.config.zone.is_some() })
}
