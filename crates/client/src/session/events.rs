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
    (EventSender { sender, backlog: backlog.clone() }, Events { receiver, backlog })
}

/// A session's events, in order.
///
/// Keep reading them, or drop this. With 4 MiB unread, the session stops reading its socket, which
/// pushes back on the server and also holds up replies.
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
        if self.backlog.bytes.fetch_sub(cost, Ordering::AcqRel) >= QUEUE_BYTES {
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

/// The driver's end of [`Events`]. It never refuses an event; the bound holds because the driver makes none while
/// there is no room.
pub(crate) struct EventSender {
    sender: mpsc::UnboundedSender<Event>,
    backlog: Arc<Backlog>,
}

impl EventSender {
    pub(crate) fn emit(&self, event: Event) {
        self.backlog.bytes.fetch_add(cost(&event), Ordering::AcqRel);
        let _ = self.sender.unbounded_send(event);
    }

    pub(crate) fn poll_room(&self, cx: &Context<'_>) -> Poll<()> {
        let has_room =
            || self.backlog.bytes.load(Ordering::Acquire) < QUEUE_BYTES || self.sender.is_closed();
        if !has_room() {
            self.backlog.driver.register(cx.waker());
        }
        if has_room() { Poll::Ready(()) } else { Poll::Pending }
    }
}
