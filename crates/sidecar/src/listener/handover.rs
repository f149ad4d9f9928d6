//! What an agent needs of a listener in order to put another in its place.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Instant;

use tokio::sync::{Semaphore, watch};
use zklb_balance::StreamEvent;
use zklb_client::Connector;
use zklb_server::extension::Stage;

use crate::listener::connection::ListenerGuard;
use crate::relay::Relay;
use crate::relay::event_loop::Job;
use crate::relay::jobs::Jobs;
use crate::relay::saved::SavedStream;
use crate::relay::settings::Relaying;

#[derive(Clone)]
pub(crate) struct Handover {
    /// A listener has no cap to keep, and so goes on accepting while it is paused.
    pub(crate) stage: watch::Sender<Stage>,
    /// Its listening socket, while it may yet accept.
    pub(crate) port: Weak<TcpListener>,
    pub(crate) connector: Connector,
    pub(crate) jobs: Jobs,
    pub(super) relaying: Relaying,
    pub(super) max_streams: u32,
    pub(super) permits: Arc<Semaphore>,
}

impl Handover {
    /// Its streams, and the connections that are looking for a server.
    pub(crate) fn connections(&self) -> u32 {
        self.max_streams - self.permits.available_permits() as u32
    }

    /// `None` if the stream is not a listener's.
    pub(crate) fn adopt(&self, sockets: [OwnedFd; 2], saved: SavedStream) -> Option<Box<dyn Job>> {
        let mut stream = self.connector.adopt(saved.server.parse().ok()?, saved.plain);
        if saved.from_client.ended {
            stream.note(StreamEvent::ClientEnded, Instant::now());
        }
        if saved.from_server.ended {
            stream.note(StreamEvent::ServerEnded, Instant::now());
        }
        let guard =
            ListenerGuard { stream, _permit: self.permits.clone().try_acquire_owned().ok() };
        Some(Box::new(Relay::restore(sockets, saved, self.relaying, guard)))
    }
}
