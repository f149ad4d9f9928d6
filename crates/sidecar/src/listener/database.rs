//! A listener for PostgreSQL or Redis, which follows the servers' roles and moves sessions between them.
//!
//! A connection begins with its [`login`] on the runtime. On the event loop its [`session`] follows the bytes, and is
//! told what the [`roles`] and any [`pause`] require. For each of its [`steps`] that needs a conversation with a
//! server, the connection leaves the event loop for a moment.

mod cancel;
mod dial;
pub(super) mod login;
mod passfile;
mod pause;
mod roles;
pub(super) mod session;
mod settings;
pub(super) mod steps;

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use zklb_client::relay::RelayConnector;
use zklb_log::always;
use zklb_protocols::StreamProtocol;
use zklb_protocols::database::redis::Scripts;
use zklb_registry::{Entry, Folder, Leadership, Pauses, Registry};

use self::cancel::CancelKeys;
use self::pause::PauseGate;
use self::roles::{RoleTracker, Roles};
pub use self::settings::{DatabaseRole, DatabaseSettings};
use crate::relay::jobs::Jobs;

/// How often the roles are decided again although no record has changed, since a primary that has gone is forgotten.
const REVIEW_PERIOD: Duration = Duration::from_secs(5);
/// How many sessions are opened for moves at once. Each may cost a SCRAM exchange, and a process on its server.
const CONCURRENT_MOVES: usize = 32;

/// What the connections of one such listener share.
pub(crate) struct Databases {
    protocol: StreamProtocol,
    settings: DatabaseSettings,
    roles: watch::Sender<Roles>,
    /// Rises whenever the roles change, so that a connection need not lock them for each request. Zero until they are
    /// known.
    version: AtomicU64,
    pause: PauseGate,
    is_stopping: AtomicBool,
    cancel_keys: CancelKeys,
    scripts: Arc<Scripts>,
    moves: Semaphore,
    has_passed_tls: AtomicBool,
}

impl Databases {
    pub(super) fn new(protocol: StreamProtocol, settings: DatabaseSettings) -> Self {
        Self {
            protocol,
            settings,
            roles: watch::Sender::default(),
            version: 0.into(),
            pause: PauseGate::default(),
            is_stopping: false.into(),
            cancel_keys: CancelKeys::default(),
            scripts: Arc::default(),
            moves: Semaphore::new(CONCURRENT_MOVES),
            has_passed_tls: false.into(),
        }
    }

    /// Has every connection end at its next rest. It takes effect by the next review.
    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    /// Waits until it knows the roles, and whether the service is paused.
    pub(super) async fn informed(&self) {
        let _ = self.roles.subscribe().wait_for(|roles| roles.is_known).await;
    }

    /// Follows the roles and the pauses for the listener on `address`, and tells its `jobs` of each change.
    pub(super) async fn follow(
        &self,
        connector: &RelayConnector,
        address: SocketAddr,
        jobs: &Jobs,
    ) -> Infallible {
        let Some(registry) = connector.registry() else { return pending().await };
        let pauses = Pauses::new(registry);
        let orders = pauses.follow();
        let follow_roles = async {
            connector.informed().await;
            // A successor must not start a transaction on a connection that its predecessor was holding.
            if registry.is_connected() {
                orders.settled().await;
                self.pause.obey(orders.get());
            }
            self.follow_roles(connector, jobs).await
        };
        let pass_on_cancels = async {
            loop {
                self.cancel_keys.news.notified().await;
                jobs.review();
            }
        };
        let catch_up = || self.catch_up(registry);
        tokio::select! {
            never = follow_roles => never,
            never = pass_on_cancels => never,
            never = self.pause.follow(&pauses, orders.changes(), address, jobs, catch_up) => never,
        }
    }

    /// Waits until its primary is the one that ZooKeeper has now. The end of a pause can arrive ahead of the records,
    /// and the writes that were held would then go to the old primary.
    async fn catch_up(&self, registry: &Registry) {
        let Ok(listed) = Folder::new(registry).read().await else { return };
        let records = listed.entries().iter().map(|entry| &entry.record);
        let primary = Leadership::among(records, None).primary().map(|it| &it.address);
        let _ = self.roles.subscribe().wait_for(|roles| roles.primary.as_ref() == primary).await;
    }

    async fn follow_roles(&self, connector: &RelayConnector, jobs: &Jobs) -> Infallible {
        let mut tracker = RoleTracker::new(self.protocol, self.settings.role);
        let latest = Mutex::new(Roles::default());
        let choose = |entries: &[&Entry]| {
            let mut latest = latest.lock();
            *latest = tracker.decide(entries.iter().map(|entry| &entry.record), Instant::now());
            latest.usable.clone()
        };
        let publish = || {
            let roles = std::mem::take(&mut *latest.lock());
            if roles == *self.roles.borrow() {
                return;
            }
            log_change(&self.roles.borrow(), &roles);
            self.roles.send_replace(roles);
            self.version.fetch_add(1, Ordering::Release);
            jobs.review();
        };
        connector.keep_choosing(REVIEW_PERIOD, choose, publish).await
    }
}

/// These lines have no rate limit, since an operator must not miss one.
fn log_change(before: &Roles, now: &Roles) {
    match (&now.dispute, &now.primary) {
        (Some(dispute), _) if now.dispute != before.dispute => always!(ERROR, "{dispute}"),
        (_, Some(primary)) if now.primary != before.primary => {
            always!(INFO, "the primary is {primary}")
        }
        _ => {}
    }
}
