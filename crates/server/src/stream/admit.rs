//! The task behind a stream: it admits the connection, and later cuts it off if it must.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::timeout;
use zklb_log::access::{self, Arrival, Connection, Ending, Peer};
use zklb_log::warn;
use zklb_registry::Address;
use zklb_wire::{Capabilities, Reason};

use zklb_net::sys::{TcpStream, reset_on_close};

use super::counted::{Forwarded, Stream};
use super::guard::StreamGuard;
use crate::admission::accept::Incoming;
use crate::admission::handshake::{Opened, Pace, Refusal, VerifiedHello, admit_plain, shake_hands};
use crate::builder::Forwarding;
use crate::state::State;
use crate::state::term::Term;

/// Lasts until the application drops the stream. To end sooner, or to be aborted, is to cut the stream off.
pub(super) async fn run(incoming: Incoming, state: Arc<State>, streams: mpsc::Sender<Stream>) {
    // Boxed, so that an idle stream does not carry the handshake's state.
    let opening = async {
        match &state.config.forwarding {
            Some(Forwarding { program, is_plain: false, .. }) => {
                after_hello(incoming, &state, program).await
            }
            _ => plain(incoming, &state).await,
        }
    };
    let Some((stream, term)) = Box::pin(opening).await else { return };
    let supervisor = stream.guard().supervisor();
    let hand_over = Box::pin(async move { streams.send(stream).await.is_ok() });
    let life = async {
        if hand_over.await {
            supervisor.stream_dropped().await;
        }
    };
    match term {
        None => life.await,
        // A standby is waiting for an active server to go, so its streams get no time to drain.
        Some(term) => _ = Box::pin(state.stopping.run_until_cancelled(term.confine(life))).await,
    }
}

async fn plain(incoming: Incoming, state: &Arc<State>) -> Option<(Stream, Option<Term>)> {
    let at = incoming.arrival.at;
    let (transport, origin, admission) = admit_plain(incoming, state).await?;
    let mut forwarded = None;
    if let Some(Forwarding { program, .. }) = &state.config.forwarding {
        let connected = timeout(state.settings().hello_timeout, connect(program)).await;
        let connected = connected.unwrap_or_else(|late| Err(late.into())).inspect_err(|error| {
            warn!(
                "resetting the connection from {}, since {program} takes none: {error}",
                origin.source
            );
            state.note_refusal(Arrival { client: origin.source, at }, Reason::Down);
            reset_on_close(transport.socket());
        });
        forwarded = Some(Forwarded { origin, at, early: Bytes::new(), program: connected.ok()? });
    }
    let term = admission.term.clone();
    let guard = StreamGuard::new(admission, state, false);
    Some((Stream::new(transport, origin.source, guard, forwarded), term))
}

async fn after_hello(
    incoming: Incoming,
    state: &Arc<State>,
    program: &Address,
) -> Option<(Stream, Option<Term>)> {
    let open = |VerifiedHello { hello, peer, .. }: VerifiedHello<'_>| {
        let origin = hello.stream;
        async move {
            let origin = origin.ok_or(Reason::WrongService)?;
            let down =
                |error| Refusal(Reason::Down, format!("the server's program is down: {error}"));
            Ok(Opened {
                server: (peer, origin, connect(program).await.map_err(down)?),
                capabilities: Capabilities::default(),
            })
        }
    };
    let at = incoming.arrival.at;
    let (mut link, admission, Opened { server: (peer, origin, program), .. }) =
        shake_hands(incoming, state, Pace::Prompt, open).await?;
    if link.flush().await.is_err() {
        reset_on_close(&program);
        let attempt = Connection::unserved(state.service(), Arrival { client: origin.source, at });
        access::record(&attempt, Ending::Reset(Peer::Client));
        return None;
    }
    let term = admission.term.clone();
    let (transport, early) = link.into_parts();
    let guard = StreamGuard::new(admission, state, origin.bound);
    Some((
        Stream::new(transport, peer, guard, Some(Forwarded { origin, at, early, program })),
        term,
    ))
}

async fn connect(program: &Address) -> io::Result<TcpStream> {
    let socket = zklb_net::connect(program).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}
