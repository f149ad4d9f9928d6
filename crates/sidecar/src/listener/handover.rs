//! A handle on a running listener, by which it is drained, or by which an agent puts another in its place.

use std::convert::Infallible;
use std::future::pending;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::timeout;
use zklb_balance::StreamEvent;
use zklb_client::relay::RelayConnector;
use zklb_log::{plural, warn};
use zklb_net::sys::DescriptorBudget;
use zklb_protocols::database::{Database, Pin};
use zklb_protocols::{Follower, Urgency, has_lossless_moves, is_database};
use zklb_server::extension::Stage;

use crate::listener::connection::Connection;
use crate::listener::database::Databases;
use crate::listener::database::session::Session;
use crate::listener::guard::ListenerGuard;
use crate::listener::pending::Shared;
use crate::relay::Relay;
use crate::relay::event_loop::Job;
use crate::relay::jobs::Jobs;
use crate::relay::saved::SavedStream;

#[derive(Clone)]
pub(crate) struct Handover {
    /// A listener has no cap to keep, and so goes on accepting while it is paused.
    pub(crate) stage: watch::Sender<Stage>,
    /// Its listening socket, while it may yet accept.
    pub(crate) port: Weak<TcpListener>,
    pub(crate) connector: RelayConnector,
    pub(crate) jobs: Jobs,
    /// Weak, because a listener leaves ZooKeeper when this is dropped.
    pub(super) shared: Weak<Shared>,
    pub(super) descriptors: DescriptorBudget,
}

impl Handover {
    /// Its streams, and the connections that are looking for a server.
    pub(crate) fn connections(&self) -> u32 {
        self.descriptors.connections() as u32
    }

    /// Waits until it knows the servers and the live settings, and for a database the roles and any pause.
    pub(crate) async fn informed(&self) {
        self.connector.informed().await;
        if let Some(databases) = self.databases() {
            databases.informed().await;
        }
    }

    fn databases(&self) -> Option<Arc<Databases>> {
        self.shared.upgrade()?.databases.clone()
    }

    /// Gives up all but the streams that the successor could not take, and asks those to reconnect to it where their
    /// protocol allows.
    pub(super) async fn retire(&self) -> Infallible {
        self.connector.retire();
        let _ = self.stage.subscribe().wait_for(|stage| *stage == Stage::Replaced).await;
        match self.shared.upgrade().and_then(|it| Some((it.protocol?, it.allows_loss))) {
            Some((_, true)) => self.connector.ask_all_to_leave(Urgency::Prompt),
            Some((protocol, _)) if has_lossless_moves(protocol) && !is_database(protocol) => {
                self.connector.ask_all_to_leave(Urgency::Lossless)
            }
            _ => {}
        }
        pending().await
    }

    /// Asks the clients to leave, and waits for the streams to end within `limit`.
    pub(super) async fn drain(&self, limit: Duration) {
        if let Some(databases) = self.databases() {
            databases.stop();
            self.jobs.review();
        }
        let last_goodbyes_after = Urgency::immediate_after(limit);
        let stages = [
            (Urgency::Prompt, last_goodbyes_after),
            (Urgency::Immediate, limit - last_goodbyes_after),
        ];
        for (urgency, time) in stages {
            self.connector.ask_all_to_leave(urgency);
            if timeout(time, self.descriptors.emptied()).await.is_ok() {
                return;
            }
        }
        warn!("cutting {} off at the drain timeout", plural(self.connections(), "stream"));
    }

    /// Goes on with a predecessor's stream. `None` if that is not a listener's.
    pub(crate) fn adopt(
        &self,
        sockets: [OwnedFd; 2],
        mut saved: SavedStream,
    ) -> Option<Box<dyn Job>> {
        let shared = self.shared.upgrade()?;
        let mut stream =
            self.connector.adopt(saved.server.parse().ok()?, saved.plain, saved.proves_server);
        if shared.protocol.is_some()
            && saved.follower.is_none()
            && saved.database.is_none()
            && !shared.has_seen_unfollowed.swap(true, Ordering::Relaxed)
        {
            warn!(
                "some connections to {:?} were opened before --protocol was set, or do not speak it; they cannot be \
                 moved, and a drain waits until their clients reconnect",
                self.connector.service()
            );
        }
        // A listener that has lost its protocol still finishes the moves that have begun.
        if let Some(follower) = saved
            .follower
            .take()
            .filter(|_| shared.protocol.is_some() && shared.databases.is_none() || saved.asked)
        {
            stream.follow(Follower::restore(*follower, Instant::now()), saved.asked);
        }
        if saved.from_client.ended {
            stream.note(StreamEvent::ClientEnded, Instant::now());
        }
        if saved.from_server.ended {
            stream.note(StreamEvent::ServerEnded, Instant::now());
        }
        let relaying = shared.relaying;
        let session = shared.databases.as_ref().map(|databases| {
            let database = match saved.database.take() {
                Some(saved) => Database::resume(*saved, Instant::now()),
                None => Database::opaque(Pin::Unfollowed, Instant::now()),
            };
            Session::adopt(database, databases, stream.server().0).into()
        });
        let mut guard = ListenerGuard::new(stream, shared, self.descriptors.reserve());
        guard.database = session;
        Some(Box::new(Connection::Open(Relay::restore(sockets, saved, relaying, guard))))
    }
}
