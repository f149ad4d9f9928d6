//! Tells the breakers how servers treat their streams.
//!
//! A full program writes its error and then closes its socket, which resets the connection. A quick client can read the
//! error and leave between the two, and on the program's own machine it often does. That would pass for a short exchange.
//! So the connection is watched for a reset a moment longer: always if its server
//! [may hang up](zklb_balance::Roster::may_hang_up), and otherwise now and then, so that all servers are judged alike.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;
use zklb_balance::{HangUpDetector, StreamEvent};
use zklb_log::warn;
use zklb_net::sys::ResetWatch;
use zklb_registry::Address;

use crate::discovery::roster::SharedRoster;
use crate::placement::Placer;
use crate::placement::claim::Claim;

/// How long a connection is watched after its client has left. One to a proven server is watched no more often.
const RESET_WAIT: Duration = Duration::from_millis(100);
/// How many connections are watched at once. As many again may wait their turn, and the rest are judged with no wait.
const MAX_WATCHED: usize = 8;

/// Watches the connections of one connector's streams for resets that come after their clients have left.
pub(super) struct LateResets {
    queue: mpsc::Sender<AbandonedStream>,
    /// From when on a connection to a proven server may be watched.
    next_sample_at: Mutex<Option<Instant>>,
}

struct AbandonedStream {
    watch: ResetWatch,
    left_at: Instant,
    detector: HangUpDetector,
    roster: SharedRoster,
    server: Address,
}

impl LateResets {
    /// Watches in the background for as long as `placer` lives.
    pub(super) fn start(placer: &Placer) -> Arc<Self> {
        let (queue, mut receiver) = mpsc::channel(MAX_WATCHED);
        let streams = stream::poll_fn(move |cx| receiver.poll_recv(cx));
        placer
            .dialer
            .in_background(streams.for_each_concurrent(MAX_WATCHED, AbandonedStream::judge));
        Arc::new(Self { queue, next_sample_at: Mutex::default() })
    }

    /// Takes over the `detector` of a stream whose client leaves `now`, if its connection is to be watched.
    pub(super) fn offer(
        &self,
        detector: &mut HangUpDetector,
        Claim { roster, server, .. }: &Claim,
        watch: impl FnOnce() -> Option<ResetWatch>,
        now: Instant,
    ) {
        if detector.awaits_reset(now)
            && (self.take_sample(now) || roster.lock().may_hang_up(server))
            && let Ok(room) = self.queue.try_reserve()
            && let Some(watch) = watch()
        {
            room.send(AbandonedStream {
                watch,
                left_at: now,
                detector: std::mem::replace(detector, HangUpDetector::finished(now)),
                roster: roster.clone(),
                server: server.clone(),
            });
        }
    }

    fn take_sample(&self, now: Instant) -> bool {
        let mut next_at = self.next_sample_at.lock();
        let is_due = next_at.is_none_or(|at| at <= now);
        if is_due {
            *next_at = Some(now + RESET_WAIT);
        }
        is_due
    }
}

impl AbandonedStream {
    async fn judge(mut self) {
        let was_reset = timeout(RESET_WAIT, self.watch.is_reset()).await.unwrap_or(false);
        let event = if was_reset { StreamEvent::Reset } else { StreamEvent::Closed };
        note(&mut self.detector, event, self.left_at, &self.roster, &self.server);
    }
}

/// Shows `event` to a stream's `detector`, and any outcome to the breaker of its `server`.
pub(super) fn note(
    detector: &mut HangUpDetector,
    event: StreamEvent,
    at: Instant,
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
