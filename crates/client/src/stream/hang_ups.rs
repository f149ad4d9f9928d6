//! Tells the breakers how servers treat their streams.
//!
//! A full program writes its error and then closes its socket, which resets the connection. A quick client can read the
//! error and leave between the two, and on the program's own machine it often does. That would pass for a short exchange.
//! So the connection to a server that [may hang up](zklb_balance::Roster::may_hang_up) is kept a moment longer.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use zklb_balance::{HangUpDetector, StreamEvent};
use zklb_log::warn;
use zklb_net::sys::ResetWatch;
use zklb_registry::Address;

use crate::discovery::roster::SharedRoster;
use crate::placement::Placer;

/// How long a connection is kept for a reset after its client has left.
const RESET_WAIT: Duration = Duration::from_millis(100);
/// How many connections are kept at once. As many again may wait their turn, and the rest are judged with no wait.
const MAX_KEPT: usize = 8;

/// A stream whose client has left, and whose server may yet reset it.
pub(super) struct AbandonedStream {
    pub(super) watch: ResetWatch,
    pub(super) detector: HangUpDetector,
    pub(super) roster: SharedRoster,
    pub(super) server: Address,
}

impl AbandonedStream {
    async fn judge(mut self) {
        let was_reset = timeout(RESET_WAIT, self.watch.is_reset()).await.unwrap_or(false);
        let event = if was_reset { StreamEvent::Reset } else { StreamEvent::Closed };
        note(&mut self.detector, event, Instant::now().into(), &self.roster, &self.server);
    }
}

/// Judges the streams that are sent to it, for as long as `placer` lives.
pub(super) fn start(placer: &Placer) -> mpsc::Sender<AbandonedStream> {
    let (sender, mut receiver) = mpsc::channel(MAX_KEPT);
    let abandoned = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    placer.dialer.in_background(abandoned.for_each_concurrent(MAX_KEPT, AbandonedStream::judge));
    sender
}

/// Shows `event` to a stream's `detector`, and any outcome to the breaker of its `server`.
pub(super) fn note(
    detector: &mut HangUpDetector,
    event: StreamEvent,
    at: std::time::Instant,
    roster: &SharedRoster,
    server: &Address,
) {
    let Some(outcome) = detector.note(event, at) else { return };
    if roster.lock().record_stream(server, outcome, at) {
        let _span = roster.lock().enter_span();
        warn!(
            "{server} accepts connections and hangs up at once, as a full program does; avoiding it"
        );
    }
}
