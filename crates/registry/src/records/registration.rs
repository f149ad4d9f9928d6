//! A server's registration: one ephemeral znode, kept in place and up to date.
//!
//! The first change is written at once. Later ones merge, with one write in flight and a pause between writes, and the
//! last value always arrives. The record is also written again after every reconnect, and when somebody else deletes or
//! overwrites it.

use std::convert::Infallible;
use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zklb_balance::write_gap;
use zklb_net::sys;
use zklb_zk::{Client, Error, Stat};

use crate::logged_backoff::LoggedBackoff;
use crate::records::node::Node;
use crate::records::record::{Protocol, Record, State};
use crate::registry::Registry;

/// The pause after a write. Changes in the meantime merge into the next write. In a large fleet, a change of the load
/// alone waits longer.
const WRITE_GAP: Duration = Duration::from_millis(50);
/// How long the number of servers is used before it is read again.
const FLEET_SIZE_TTL: Duration = Duration::from_secs(2);
/// How long the record of a plain server says "draining" before it is removed.
const DRAINING_NOTICE: Duration = Duration::from_millis(250);

/// A record in ZooKeeper. It is written again whenever it changes, and whenever it is deleted,
/// overwritten or lost with its session. It goes when it is dropped and its [`Registry`] is closed.
#[derive(Debug)]
pub struct Registration {
    id: String,
    written: CancellationToken,
    settled: CancellationToken,
    writer: AbortOnDropHandle<()>,
    /// Keeps the znode of a shared session until this is dropped. It is never used otherwise, so a panic cannot expose
    /// a broken state.
    _node: AssertUnwindSafe<Arc<Node>>,
}

impl Registration {
    /// Publishes `describe` of the latest `source` as the znode `id`, in the background. While `describe` gives `None`,
    /// there is no record. An existing record of that name is replaced in one step, so that no listing lacks it. Needs
    /// a tokio runtime.
    pub fn start<T: Send + Sync + 'static>(
        id: String,
        registry: &Registry,
        source: watch::Receiver<T>,
        describe: impl Fn(&T) -> Option<Record> + Send + Sync + 'static,
    ) -> Self {
        let folder = registry.folder();
        let backoff = LoggedBackoff::new(registry, format!("register under {folder}"));
        let node = Arc::new(Node::new(registry, folder.child(&id).unwrap_or_default()));
        let name = registry.service().name().to_owned();
        let registered_ms = sys::unix_time().as_millis() as u64;
        let own_id = id.clone();
        let encode = move |record: &Record| record.encode(&name, &own_id, registered_ms);
        let written = CancellationToken::new();
        let settled = CancellationToken::new();
        let writer = Writer {
            node: node.clone(),
            source,
            describe,
            encode,
            backoff,
            listed: None,
            fleet: None,
            written: written.clone(),
            settled: settled.clone(),
        };
        let registry = registry.clone();
        let is_written = written.clone();
        let check_neighbours = async move {
            is_written.cancelled().await;
            let _ = registry
                .zookeeper()
                .retry(async |client| registry.look_for_spring(&client).await)
                .await;
        };
        let writer = sys::spawn(async { tokio::join!(writer.run(), check_neighbours).1 });
        Self {
            id,
            written,
            settled,
            writer: AbortOnDropHandle::new(writer),
            _node: AssertUnwindSafe(node),
        }
    }

    /// The name of its znode.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Waits until the record has been written once.
    pub async fn written(&self) {
        self.written.cancelled().await;
    }

    /// Waits until any earlier record of this name has been replaced or removed.
    pub async fn settled(&self) {
        self.settled.cancelled().await;
    }

    /// Leaves the record as it is from now on, for a successor to replace.
    pub fn stop_writing(&self) {
        self.writer.abort();
    }
}

/// Whether clients must be woken to read `next`. They watch only the folder's children. A server with a hello tells
/// those that dial it of a drain, but a plain one has no way of its own to say that, or that connections should leave.
fn must_announce(last: &Record, next: &Record) -> bool {
    let has_new_state = (last.state, last.last_resort) != (next.state, next.last_resort);
    // Listeners measure the work of a server whose record has any.
    let has_new_request =
        next.shed.is_some() && next.shed != last.shed || next.work.is_some() && last.work.is_none();
    let terms = |record: &Record| record.down.as_ref().map(|down| (down.close, down.draining));
    terms(last) != terms(next)
        || last.standing() != next.standing()
        || next.protocol == Protocol::Tcp && (has_new_state || has_new_request)
}

struct Writer<T, D, E> {
    node: Arc<Node>,
    source: watch::Receiver<T>,
    describe: D,
    encode: E,
    backoff: LoggedBackoff,
    /// The last record that was written, until it is withdrawn.
    listed: Option<Record>,
    /// The number of the folder's children, and when they were counted.
    fleet: Option<(usize, Instant)>,
    written: CancellationToken,
    settled: CancellationToken,
}

impl<T, D: Fn(&T) -> Option<Record>, E: Fn(&Record) -> Vec<u8>> Writer<T, D, E> {
    async fn run(mut self) {
        let registry = self.node.registry.clone();
        registry.audit().await;
        loop {
            let error = registry.while_connected(|client| self.keep(client)).await;
            self.backoff.wait_after(error).await;
        }
    }

    async fn keep(&mut self, client: Client) -> Result<Infallible, Error> {
        let client = &client;
        loop {
            let record = (self.describe)(&self.source.borrow_and_update());
            let Some(record) = record else {
                self.withdraw(client).await?;
                self.settled.cancel();
                let describe = &mut self.describe;
                if self.source.wait_for(move |value| describe(value).is_some()).await.is_err() {
                    return pending().await;
                }
                continue;
            };
            let written = self.write(client, &record).await?;
            self.listed = Some(record.clone());
            self.written.cancel();
            self.settled.cancel();
            self.backoff.reset();
            self.pause(client, &record).await?;

            // The znode is watched only while the record is unchanged, since the next write would repair it anyway.
            if (self.describe)(&self.source.borrow_and_update()) != self.listed {
                continue;
            }
            let (stat, watcher) = client.check_and_watch_stat(self.node.path.as_str()).await?;
            if stat.is_some_and(|stat| stat.mzxid == written.mzxid) {
                tokio::select! {
                    Ok(()) = self.source.changed() => {}
                    _ = watcher.changed() => {}
                }
            }
        }
    }

    async fn write(&self, client: &Client, record: &Record) -> Result<Stat, Error> {
        let data = (self.encode)(record);
        let written = self.node.put(client, &data).await?;
        match &self.listed {
            // Clients forget what they have held against a server when its znode is new.
            Some(last) if last.state == State::Down && record.state != State::Down => {
                return self.node.replace(client, &data).await;
            }
            Some(last) if !must_announce(last, record) => {}
            // A znode that is new has woken them already. Any other has come from a predecessor in this process.
            None if written.version == 0 => {}
            _ => self.node.wake_watchers(client).await?,
        }
        Ok(written)
    }

    /// Waits until the next write is due after that of `record`.
    async fn pause(&mut self, client: &Client, record: &Record) -> Result<(), Error> {
        let now = Instant::now();
        let servers = match self.fleet {
            Some((servers, at)) if now < at + FLEET_SIZE_TTL => servers,
            _ => {
                let folder = client.check_stat(self.node.registry.folder().as_str()).await?;
                self.fleet.insert((folder.map_or(0, |it| it.num_children as usize), now)).0
            }
        };
        let due_at = now + write_gap(servers);
        let mut looked_at = now;
        // A busy server's count changes with every connection, so changes are looked at only once in each gap.
        loop {
            sleep_until(due_at.min(looked_at + WRITE_GAP)).await;
            looked_at = Instant::now();
            let next = (self.describe)(&self.source.borrow_and_update());
            let is_urgent = next.is_none_or(|next| !record.differs_only_in_load(&next));
            if is_urgent
                || looked_at >= due_at
                || !matches!(timeout_at(due_at, self.source.changed()).await, Ok(Ok(())))
            {
                return Ok(());
            }
        }
    }

    /// Removes the record. Clients briefly fall back on a server that has vanished without draining, and a plain server
    /// cannot refuse them. So its record first comes back as draining, in a new znode, which even idle clients read.
    async fn withdraw(&mut self, client: &Client) -> Result<(), Error> {
        self.node.remove(client).await?;
        if let Some(last) = self.listed.take().filter(|last| last.protocol == Protocol::Tcp) {
            let notice = (self.encode)(&Record {
                state: State::Draining,
                down: None,
                last_resort: false,
                shed: None,
                ..last
            });
            self.node.create(client, &notice).await?;
            sleep(DRAINING_NOTICE).await;
            self.node.remove(client).await?;
        }
        Ok(())
    }
}
