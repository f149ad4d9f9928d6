//! The task behind a stream: it admits the connection, and later cuts it off if it must.

use std::sync::Arc;
use std::{fmt, io};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::mpsc;
use zklb_wire::Reason;
use zklb_zk::sys::{TcpStream, reset_on_close};

use super::counted::{Forwarded, Stream};
use super::guard::StreamGuard;
use crate::admission::accept::Incoming;
use crate::admission::handshake::{Refusal, VerifiedHello, admit_plain, shake_hands};
use crate::state::State;
use crate::state::term::Term;

/// Connects to the program behind a forwarder.
#[derive(Clone)]
pub(super) struct Upstream(
    Arc<dyn Fn() -> BoxFuture<'static, io::Result<TcpStream>> + Send + Sync>,
);

impl Upstream {
    pub(super) fn new<Connecting: Future<Output = io::Result<TcpStream>> + Send + 'static>(
        connect: impl Fn() -> Connecting + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move || connect().boxed()))
    }
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upstream").finish_non_exhaustive()
    }
}

/// Lasts until the application drops the stream. To end sooner, or to be aborted, is to cut the stream off.
pub(super) async fn run(
    incoming: Incoming,
    state: Arc<State>,
    upstream: Option<Upstream>,
    streams: mpsc::Sender<Stream>,
) {
    // Boxed, so that an idle stream does not carry the handshake's state.
    let opening = async {
        match upstream {
            None => plain(incoming, &state).await,
            Some(upstream) => forwarded(incoming, &state, upstream).await,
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

async fn plain(incoming: Incoming, state: &State) -> Option<(Stream, Option<Term>)> {
    let peer = incoming.peer;
    let (transport, admission) = admit_plain(incoming, state).await?;
    let term = admission.term.clone();
    Some((Stream::new(transport, peer, StreamGuard::new(admission, state, false), None), term))
}

async fn forwarded(
    incoming: Incoming,
    state: &State,
    upstream: Upstream,
) -> Option<(Stream, Option<Term>)> {
    let open = |VerifiedHello { hello, peer, .. }: VerifiedHello<'_>| {
        let origin = hello.stream;
        async move {
            let origin = origin.ok_or(Reason::WrongService)?;
            let down =
                |error| Refusal(Reason::Down, format!("the server's program is down: {error}"));
            Ok((peer, origin, upstream.0().map_err(down).await?))
        }
    };
    let (mut link, admission, (peer, origin, program)) = shake_hands(incoming, state, open).await?;
    link.flush().await.inspect_err(|_| reset_on_close(&program)).ok()?;
    let term = admission.term.clone();
    let ((transport, early), guard) =
        (link.into_parts(), StreamGuard::new(admission, state, origin.bound));
    Some((Stream::new(transport, peer, guard, Some(Forwarded { origin, early, program })), term))
}
