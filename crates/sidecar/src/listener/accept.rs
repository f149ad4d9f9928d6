//! A listener's accepting, which shares its connections out among the event loops.

use std::io::ErrorKind;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use mio::Interest;
use mio::event::Event;
use mio::net::TcpListener;
use tokio::sync::watch;
use tracing::Span;
use zklb_log::warn;
use zklb_net::sys::DescriptorBudget;
use zklb_protocols::Peer;

use crate::listener::connection::Connection;
use crate::listener::pending::{PendingConnection, Shared};
use crate::relay::event_loop::{Context, Job, Next};

/// The pause while there are no descriptors to be had.
const PAUSE: Duration = Duration::from_millis(50);
/// After this many accepts, the thread's other jobs have their turn.
const BATCH: usize = 64;

pub(crate) struct AcceptLoop {
    socket: TcpListener,
    shared: Arc<Shared>,
    descriptors: DescriptorBudget,
    /// Cleared to stop accepting. The sender knows that the socket is closed when this is dropped.
    is_open: watch::Receiver<bool>,
    is_watched: bool,
    is_failing: bool,
    /// The listener's span, since a relay's threads are in none.
    span: Span,
}

impl AcceptLoop {
    pub(crate) fn new(
        socket: std::net::TcpListener,
        shared: Arc<Shared>,
        descriptors: DescriptorBudget,
        is_open: watch::Receiver<bool>,
    ) -> Self {
        let socket = TcpListener::from_std(socket);
        let span = Span::current();
        Self { socket, shared, descriptors, is_open, is_watched: false, is_failing: false, span }
    }

    /// Accepts a batch of connections, and returns whether more may be waiting.
    fn admit(&mut self, cx: &mut Context<'_>) -> std::io::Result<bool> {
        if !self.is_watched {
            cx.registry.register(&mut self.socket, cx.token(Peer::Client), Interest::READABLE)?;
            self.is_watched = true;
        }
        for _ in 0..BATCH {
            if self.descriptors.connections() >= self.descriptors.room() as usize {
                return Err(std::io::Error::other(
                    "the limit on open files allows no more streams",
                ));
            }
            // This comes first, so that a hand-over never takes the listener for empty while it has a connection.
            let reservation = self.descriptors.reserve();
            let accepted = match self.socket.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
                accepted => accepted?,
            };
            let pending = PendingConnection::new(self.shared.clone(), accepted, reservation);
            if let Some(pending) = pending.if_allowed() {
                cx.start(Box::new(Connection::New(pending)));
            }
        }
        Ok(true)
    }
}

impl Job for AcceptLoop {
    fn note(&mut self, _: Peer, _: &Event) {}

    fn advance(&mut self, cx: &mut Context<'_>) -> Next {
        if !*self.is_open.borrow() {
            // Closing alone would not do that while another descriptor of the socket is open.
            let _ = cx.registry.deregister(&mut self.socket);
            return Next::Done;
        }
        match self.admit(cx) {
            Ok(true) => Next::Again,
            Ok(false) => {
                self.is_failing = false;
                Next::Wait(None)
            }
            Err(error) => {
                if !mem::replace(&mut self.is_failing, true) {
                    let _span = self.span.enter();
                    warn!("cannot accept connections for now: {error}");
                }
                Next::Wait(Some(cx.now + PAUSE))
            }
        }
    }
}
