//! Suspending a relay for another process, and going on with one that another process has suspended.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::Bytes;
use mio::Registry;
use mio::net::TcpStream;
use zklb_protocols::{Peer, PerPeer};

use crate::relay::end::End;
use crate::relay::event_loop::Transferable;
use crate::relay::flow::Flow;
use crate::relay::history::History;
use crate::relay::saved::SavedStream;
use crate::relay::settings::Relaying;
use crate::relay::{Guard, Relay};

impl<T: Guard> Relay<T> {
    /// Goes on with a stream that has been [suspended](Transferable::suspend). The client's socket comes first.
    pub(crate) fn restore(
        sockets: [OwnedFd; 2],
        saved: SavedStream,
        settings: Relaying,
        guard: T,
    ) -> Self {
        let [client, server] = sockets.map(|socket| End::new(TcpStream::from_std(socket.into())));
        let flows = PerPeer {
            client: Flow::restore(saved.from_client),
            server: Flow::restore(saved.from_server),
        };
        let mut history = History::restore(saved.history, || client.socket.peer_addr().ok());
        history.first_to_close = Peer::BOTH.into_iter().find(|&peer| flows[peer].has_ended);
        let mut relay =
            Self::new((client, Bytes::new()), (server, Bytes::new()), history, settings, guard);
        relay.flows = flows;
        relay.was_written_to_after_end = saved.written_after_end;
        relay
    }
}

impl<T: Guard> Transferable for Relay<T> {
    fn suspend(&mut self, registry: &Registry) -> SavedStream {
        self.unwatch(registry);
        // The option is the socket's, and so would reach a successor that may not know to clear it.
        self.ends.both_mut().into_iter().for_each(|end| end.set_reset_on_close(false));
        SavedStream {
            from_client: self.flows.client.save(),
            from_server: self.flows.server.save(),
            history: Some(self.history.save()),
            written_after_end: self.was_written_to_after_end,
            ..self.guard.save()
        }
    }

    fn sockets(&self) -> [BorrowedFd<'_>; 2] {
        self.ends.both().map(|end| end.socket.as_fd())
    }

    fn release(&mut self) {
        self.ends.both_mut().into_iter().for_each(|end| end.ends_in_order = true);
        self.is_released = true;
    }
}
