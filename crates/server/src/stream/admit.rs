//! The task behind a stream: it admits the connection, and later cuts it off if it must.

use std::sync::Arc;
use std::{fmt, io};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::mpsc;
use zklb_wire::Reason;
use zklb_zk::sys::TcpStream;

use super::counted::{Forwarded, Stream};
use super::guard::StreamGuard;
use crate::admission::accept::Incoming;
use crate::admission::handshake::{Applicant, Refusal, admit_plain, shake_hands};
use crate::state::State;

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
        let stream = match upstream {
            None => plain(incoming, &state).await?,
            Some(upstream) => forwarded(incoming, &state, upstream).await?,
        };
        let supervisor = stream.guard().supervisor();
        streams.send(stream).await.ok().map(|()| supervisor)
    };
    let Some((supervisor, term)) = Box::pin(opening).await else { return };
    match term {
        None => supervisor.stream_dropped().await,
        // A standby is waiting for an active server to go, so its streams get no time to drain.
        Some(term) => {
            Box::pin(state.stopping.run_until_cancelled(term.confine(supervisor.stream_dropped())))
                .await;
        }
    }
}

async fn plain(incoming: Incoming, state: &State) -> Option<Stream> {
    let peer = incoming.peer;
    let (transport, admission) = admit_plain(incoming, state).await?;
    Some(Stream::new(transport, peer, StreamGuard::new(admission, state, false), None))
}

async fn forwarded(incoming: Incoming, state: &State, upstream: Upstream) -> Option<Stream> {
    let open = |Applicant { hello, peer, .. }: Applicant<'_>| {
        let origin = hello.stream;
        async move {
            let origin = origin.ok_or(Reason::WrongService)?;
            let down =
                |error| Refusal(Reason::Down, format!("the server's program is down: {error}"));
            Ok((peer, origin, upstream.0().map_err(down).await?))
        }
    };
    let (mut link, admission, (peer, origin, program)) = shake_hands(incoming, state, open).await?;
    link.flush().await.ok()?;
    let ((transport, early), guard) =
        (link.into_parts(), StreamGuard::new(admission, state, origin.bound));
    Some(Stream::new(transport, peer, guard, Some(Forwarded { origin, early, program })))
}
