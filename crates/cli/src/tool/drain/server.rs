//! Giving one server orders, and waiting until it has carried them out.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use tokio::time::{sleep, timeout};
use zklb_lock::Locks;
use zklb_log::{plural, warn};
use zklb_net::Backoff;
use zklb_registry::{
    Address, Drain, DrainOrder, Entry, Folder, KeptOrder, Protocol, Record, Registry,
};
use zklb_web::Survey;

use super::capacity::{self, Spare};
use super::progress::Progress;
use crate::process::terminal::print_line;

const POLL: Duration = Duration::from_millis(100);
/// The pause after a read that ZooKeeper has not answered.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// How long a server gets to publish its new state. A live one needs far less.
const STATE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a drain waits for other drains of its service to have been ordered.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a server may be unlisted. One whose session expired in an outage of ZooKeeper registers again within this.
const UNLISTED_GRACE: Duration = Duration::from_secs(3);

/// A server that takes orders.
pub(crate) struct Server {
    registry: Registry,
    folder: Folder,
    /// The server's names, as a kept order would have them.
    pub(crate) names: KeptOrder,
    /// Whether a new process at the same address counts as this server.
    follows_restarts: bool,
}

/// How a drain is ordered.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    /// Whether the order outlasts restarts.
    pub(crate) keep: bool,
    /// Whether it may leave the service with no server.
    pub(crate) force: bool,
}

impl Server {
    /// The process that has written `entry`.
    pub(crate) fn listed(registry: &Registry, entry: &Entry) -> anyhow::Result<Self> {
        let Record { address, revision, .. } = &entry.record;
        ensure!(*revision > 0, "{address} was not registered by zklb, and takes no orders");
        Ok(Self {
            follows_restarts: false,
            ..Self::at_address(registry, KeptOrder::for_server(entry))
        })
    }

    /// Whichever process has the address in `names`.
    pub(crate) fn at_address(registry: &Registry, names: KeptOrder) -> Self {
        Self {
            registry: registry.clone(),
            folder: Folder::new(registry),
            names,
            follows_restarts: true,
        }
    }

    pub(crate) fn address(&self) -> &Address {
        &self.names.address
    }

    pub(crate) async fn refuse_if_elected(&self) -> anyhow::Result<()> {
        let mut survey = Survey::of(self.registry.service().clone());
        let services = survey.read().await;
        survey.close().await;
        let address = self.address().to_string();
        let leads = services?.iter().any(|service| service.leader.as_ref() == Some(&address));
        ensure!(!leads, "{address} is an active/standby leader; send it SIGTERM to hand over");
        Ok(())
    }

    /// Gives the order, and returns the record once the server obeys it.
    ///
    /// That takes a lock, or two drains at once could each count on the other's server.
    pub(crate) async fn drain(
        &self,
        order: DrainOrder,
        terms: Terms,
        locks: &Locks,
    ) -> anyhow::Result<Record> {
        let guard =
            locks.mutex(&self.registry.drain_lock_path())?.lock_timeout(LOCK_TIMEOUT).await?;
        let guard =
            guard.context("another drain of this service has hung while it was being ordered")?;
        let outcome = async {
            self.check_capacity(terms.force).await?;
            self.order(order, terms.keep).await?;
            self.wait_until_draining_is(true).await?.with_context(|| self.unlisted())
        };
        let outcome = outcome.await;
        let _ = guard.release().await;
        outcome
    }

    /// Gives the order, or changes it.
    pub(crate) async fn order(&self, order: DrainOrder, keep: bool) -> anyhow::Result<()> {
        match keep {
            true => Drain::keep(&self.registry, &self.names, order).await?,
            false => self.ordinary_order()?.order(order).await?,
        }
        Ok(())
    }

    /// Returns whether there was one.
    pub(crate) async fn withdraw_ordinary_order(&self) -> anyhow::Result<bool> {
        Ok(self.ordinary_order()?.withdraw().await?)
    }

    fn ordinary_order(&self) -> anyhow::Result<Drain> {
        Ok(Drain::of(&self.registry, self.names.id.as_deref().unwrap_or_default())?)
    }

    async fn check_capacity(&self, force: bool) -> anyhow::Result<()> {
        let listed = self.folder.read().await?;
        let entry = self.find(listed.entries()).with_context(|| self.unlisted())?;
        let Record { address, connections, protocol, replication, .. } = &entry.record;
        match capacity::without(entry, listed.entries()) {
            Spare::Enough => {}
            Spare::Room(room) => {
                warn!(
                    "the other servers have room for {room} of its {connections} sessions; the rest stay"
                );
            }
            Spare::None if !force && replication.as_ref().is_some_and(|it| it.is_primary()) => {
                bail!(
                    "{address} is the primary of {:?}, whose writes can go nowhere else; switch over under \"zklb pause\" first, or add --force",
                    self.registry.service().name()
                )
            }
            Spare::None if !force => bail!(
                "{address} is the last server of {:?} that is up; start or undrain another, or add --force",
                self.registry.service().name()
            ),
            Spare::None if *protocol == Protocol::Framed => warn!(
                "{address} is the last server: its sessions stay until another comes, and no new one can open"
            ),
            Spare::None => warn!("{address} is the last server: no new stream can open"),
        }
        Ok(())
    }

    /// Whether its clients may never leave, because its program is down, they have nowhere to go, or they may be pinned
    /// to a database.
    pub(crate) async fn may_never_empty(&self) -> anyhow::Result<bool> {
        let listed = self.folder.read().await?;
        Ok(self.find(listed.entries()).is_some_and(|entry| {
            entry.record.down.is_some()
                || entry.record.replication.is_some()
                || capacity::room_elsewhere(entry, listed.entries()).is_none()
        }))
    }

    fn find<'a>(&self, entries: &'a [Entry]) -> Option<&'a Entry> {
        entries.iter().find(|entry| match self.follows_restarts {
            true => self.names.applies_to(&entry.record),
            false => self.names.id.as_ref() == Some(&entry.id),
        })
    }

    /// The server's current entry, or `None` if it is not listed.
    pub(crate) async fn entry(&self) -> Result<Option<Entry>, zklb_registry::Error> {
        Ok(self.find(self.folder.read().await?.entries()).cloned())
    }

    /// The server's record after a short pause. It waits out an outage of ZooKeeper, as a drain itself does.
    pub(crate) async fn next_record(&self) -> Option<Record> {
        sleep(POLL).await;
        loop {
            match self.entry().await {
                Ok(entry) => return entry.map(|entry| entry.record),
                Err(error) => warn!("{error}; still trying"),
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    fn unlisted(&self) -> String {
        format!("{} is no longer listed", self.address())
    }

    /// Waits until the record says so, and returns it. Returns `None` if the server is unlisted instead.
    pub(crate) async fn wait_until_draining_is(
        &self,
        is_draining: bool,
    ) -> anyhow::Result<Option<Record>> {
        let wait = async {
            // A server usually obeys within a few milliseconds.
            let mut pauses = Backoff::new(POLL / 32, POLL);
            loop {
                match self.entry().await? {
                    Some(entry) if entry.record.is_draining() != is_draining => {
                        sleep(pauses.next_exact()).await
                    }
                    entry => return Ok(entry.map(|entry| entry.record)),
                }
            }
        };
        let late = || {
            format!(
                "ZooKeeper has the change, but {} has not obeyed; it may be stopping, frozen or dead",
                self.address()
            )
        };
        timeout(STATE_TIMEOUT, wait).await.with_context(late)?
    }

    /// Waits until nothing runs on the server and nothing new can come, starting from this `record`. It keeps the
    /// number of connections in `left` meanwhile.
    pub(crate) async fn wait_until_empty(
        &self,
        mut record: Record,
        left: &mut u32,
    ) -> anyhow::Result<()> {
        let address = self.address();
        let mut progress = Progress::begin(&record)?;
        let mut missing_since = None;
        while record.unfinished() > 0 || record.admitting {
            match self.next_record().await {
                Some(next) if !next.is_draining() => bail!("{address} was undrained"),
                Some(next) => {
                    record = next;
                    missing_since = None;
                    *left = record.unfinished();
                    progress.show(&record)?;
                }
                None if missing_since.get_or_insert_with(Instant::now).elapsed()
                    < UNLISTED_GRACE => {}
                None => bail!("{}; it last had {}", self.unlisted(), plural(*left, "session")),
            }
        }
        drop(progress);
        Ok(print_line(format_args!("{address} is empty"))?)
    }
}
