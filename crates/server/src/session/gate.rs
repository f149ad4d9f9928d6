//! Stopping all the sessions of a key between their requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use tokio::sync::Notify;
use tokio::time::Instant;
use zklb_protocols::{Activity, Readiness, WorkUnit};

/// The bit of [`Gate::requests`] that says that the gate is closed.
const CLOSED: u32 = 1 << 31;

/// What the sessions of one key share with the task that may move it.
#[derive(Debug)]
pub(crate) struct Gate {
    /// The running requests and [`CLOSED`], in one word so that no request can slip past a close.
    requests: AtomicU32,
    last_ended: Notify,
    streams: AtomicU32,
    /// Whether requests for streams must wait, so that the open ones can all end.
    holds_streams_back: AtomicBool,
    /// The work of all the sessions.
    pub(crate) activity: Activity,
}

/// One running request.
#[derive(Debug)]
pub(crate) struct Pass(Arc<Gate>);

/// One streamed reply.
#[derive(Debug)]
pub(super) struct StreamPass(Arc<Gate>);

impl Gate {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            requests: 0.into(),
            last_ended: Notify::new(),
            streams: 0.into(),
            holds_streams_back: false.into(),
            activity: Activity::new(Readiness::Lossless, WorkUnit::Busy, Instant::now().into()),
        })
    }

    /// Lets a request begin, unless the gate is closed. It may take over the pass of the `previous` one, which spares
    /// pipelined requests the writes to memory that the key's sessions share.
    pub(super) fn pass(
        self: &Arc<Self>,
        previous: Option<Pass>,
        is_for_stream: bool,
    ) -> Option<Pass> {
        if is_for_stream && self.holds_streams_back.load(Ordering::Acquire) {
            return None;
        } else if previous.is_some() {
            return previous.filter(|_| self.requests.load(Ordering::Acquire) < CLOSED);
        }
        let enter = |requests| (requests < CLOSED).then_some(requests + 1);
        self.requests.fetch_update(Ordering::AcqRel, Ordering::Acquire, enter).ok()?;
        Some(Pass(self.clone()))
    }

    pub(super) fn pass_stream(self: &Arc<Self>) -> StreamPass {
        self.streams.fetch_add(1, Ordering::AcqRel);
        StreamPass(self.clone())
    }

    pub(crate) fn has_streams(&self) -> bool {
        self.streams.load(Ordering::Acquire) > 0
    }

    /// After `false`, the caller must wake the sessions.
    pub(crate) fn hold_streams_back(&self, holds: bool) {
        self.holds_streams_back.store(holds, Ordering::Release);
    }

    pub(crate) fn close(&self) {
        self.requests.fetch_or(CLOSED, Ordering::AcqRel);
    }

    /// The caller must wake the sessions.
    pub(crate) fn open(&self) {
        self.requests.fetch_and(!CLOSED, Ordering::AcqRel);
    }

    /// Waits until no request runs behind a closed gate.
    pub(crate) async fn emptied(&self) {
        while self.requests.load(Ordering::Acquire) != CLOSED {
            self.last_ended.notified().await;
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if self.0.requests.fetch_sub(1, Ordering::AcqRel) == CLOSED + 1 {
            self.0.last_ended.notify_one();
        }
    }
}

impl Drop for StreamPass {
    fn drop(&mut self) {
        self.0.streams.fetch_sub(1, Ordering::AcqRel);
    }
}
