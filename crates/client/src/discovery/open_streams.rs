//! The streams that show a plain server to be the process that was listed at its address.
//!
//! A plain server has no hello, so once its record has vanished, any program may be answering there. A connection
//! that was opened while it was listed, and that neither side has ended, shows that the listed process still runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use zklb_net::sys::{self, Transport};
use zklb_registry::Address;

/// A connection that an application holds. It may lie unread in a pool, so its end shows only on its socket.
pub(crate) type SharedTransport = Arc<Mutex<Transport>>;

/// A stream's server, and a number that is unique among the connector's streams.
pub(crate) type StreamKey = (Address, u64);

#[derive(Default)]
pub(crate) struct OpenStreams(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// A relayed stream has `None`: the relay reads its sockets all the time, and removes the entry when either side
    /// ends.
    streams: BTreeMap<StreamKey, Option<SharedTransport>>,
    last_number: u64,
}

impl OpenStreams {
    pub(crate) fn insert(&self, server: Address, transport: Option<SharedTransport>) -> StreamKey {
        let mut table = self.0.lock();
        table.last_number += 1;
        let key = (server, table.last_number);
        table.streams.insert(key.clone(), transport);
        key
    }

    pub(crate) fn remove(&self, key: &StreamKey) {
        self.0.lock().streams.remove(key);
    }

    /// Whether any stream to `server` is still open both ways.
    pub(super) fn any_to(&self, server: &Address) -> bool {
        let table = self.0.lock();
        let mut streams = table.streams.range((server.clone(), 0)..=(server.clone(), u64::MAX));
        streams.any(|(_, transport)| {
            transport.as_ref().is_none_or(|it| !sys::has_peer_ended(it.lock().socket()))
        })
    }
}
