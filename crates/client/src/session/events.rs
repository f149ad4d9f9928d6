//! What happens to a session besides replies.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_channel::mpsc;
use futures_util::task::AtomicWaker;
use futures_util::{Stream, StreamExt};
use zklb_registry::Address;

use crate::error::Loss;

const QUEUE_BYTES: usize = 4 << 20;
/// A session that has skipped events goes on doing so until fewer bytes than this are unread.
const RESUME_UNDER: usize = QUEUE_BYTES / 2;
/// The bytes that each event counts for besides its payload, so that empty events are bounded too.
const OVERHEAD: usize = 128;

/// Something that happened to a session. `P` is the type of its pushes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<P = Bytes> {
    /// What the server has sent unasked.
    Push(P),
    /// The session may have missed pushes of its key, and the key may have been opened anew. Ask for its present state.
    /// No later push is missed without another such event.
    ///
    /// Only a session whose server owns its key gets this: at its start, after a failover, and after it has fallen far
    /// behind.
    CatchUp,
    /// The session has moved to another server, with no request or push lost. The pushes before this event are the old
    /// server's, and those after it the new one's.
    #[non_exhaustive]
    Moved {
        /// The old server.
        from: Address,
        /// The new server.
        to: Address,
    },
    /// The session has lost its server, and is looking for another.
    #[non_exhaustive]
    Lost {
        /// The server.
        server: Address,
        /// What happened.
        cause: Loss,
    },
    /// The session has a server again, whose handler knows only the state that the last one left.
    #[non_exhaustive]
    Resumed {
        /// The server that was lost.
        from: Address,
        /// The new server.
        to: Address,
        /// What had happened.
        cause: Loss,
        /// The time without a server, including any silence that it took to notice.
        after: Duration,
    },
}

#[cfg(feature = "serde")]
impl Event {
    pub(super) fn try_map<P, E>(
        self,
        parse: impl FnOnce(Bytes) -> Result<P, E>,
    ) -> Result<Event<P>, E> {
        Ok(match self {
            Self::Push(payload) => Event::Push(parse(payload)?),
            Self::CatchUp => Event::CatchUp,
            Self::Moved { from, to } => Event::Moved { from, to },
            Self::Lost { server, cause } => Event::Lost { server, cause },
            Self::Resumed { from, to, cause, after } => Event::Resumed { from, to, cause, after },
        })
    }
}

#[derive(Debug, Default)]
struct Backlog {
    bytes: AtomicUsize,
    driver: AtomicWaker,
}

fn cost(event: &Event) -> usize {
    OVERHEAD + if let Event::Push(payload) = event { payload.len() } else { 0 }
}

/// Makes a session's event queue. It is not tokio's channel, which would hold room for 32 events even while it is
/// empty.
pub(crate) fn channel() -> (EventSender, Events) {
    let (sender, receiver) = mpsc::unbounded();
    let backlog = Arc::<Backlog>::default();
    (
        EventSender { sender, backlog: backlog.clone(), skips: false, has_gap: false },
        Events { receiver, backlog },
    )
}

/// A session's events, in order.
///
/// Keep reading them, or drop this. With 4 MiB unread, the session stops reading its socket, which
/// pushes back on the server and also holds up replies. A session whose server owns its key skips
/// events instead, and then gives [`Event::CatchUp`].
#[derive(Debug)]
pub struct Events {
    receiver: mpsc::UnboundedReceiver<Event>,
    backlog: Arc<Backlog>,
}

impl Events {
    /// The next event, or `None` once the session is closed. Safe to cancel.
    pub async fn recv(&mut self) -> Option<Event> {
        self.next().await
    }
}

impl Stream for Events {
    type Item = Event;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Event>> {
        let event = ready!(self.receiver.poll_next_unpin(cx));
        let cost = event.as_ref().map_or(0, cost);
        if self.backlog.bytes.fetch_sub(cost, Ordering::AcqRel) >= RESUME_UNDER {
            self.backlog.driver.wake();
        }
        Poll::Ready(event)
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.receiver.close();
        self.backlog.driver.wake();
    }
}

/// The driver's end of [`Events`]. The bound holds because the driver makes no event while there is no room, or else
/// because those are skipped.
pub(crate) struct EventSender {
    sender: mpsc::UnboundedSender<Event>,
    backlog: Arc<Backlog>,
    /// Set for a session that has a key. Its application may await a call before it reads on, in order to catch up, so
    /// the driver must always read.
    pub(crate) skips: bool,
    has_gap: bool,
}

impl EventSender {
    pub(crate) fn emit(&mut self, event: Event) {
        self.has_gap |= self.skips && !self.is_under(QUEUE_BYTES);
        if !self.has_gap {
            self.backlog.bytes.fetch_add(cost(&event), Ordering::AcqRel);
            let _ = self.sender.unbounded_send(event);
        }
    }

    /// Ready if an event may be emitted. Also ends any gap once there is room.
    pub(crate) fn poll_room(&mut self, cx: &Context<'_>) -> Poll<()> {
        if self.has_gap && self.poll_under(RESUME_UNDER, cx).is_ready() {
            self.has_gap = false;
            self.emit(Event::CatchUp);
        }
        if self.skips { Poll::Ready(()) } else { self.poll_under(QUEUE_BYTES, cx) }
    }

    fn poll_under(&self, bytes: usize, cx: &Context<'_>) -> Poll<()> {
        if !self.is_under(bytes) {
            self.backlog.driver.register(cx.waker());
        }
        if self.is_under(bytes) { Poll::Ready(()) } else { Poll::Pending }
    }

    fn is_under(&self, bytes: usize) -> bool {
        self.backlog.bytes.load(Ordering::Acquire) < bytes || self.sender.is_closed()
    }
}
