//! A server's side: one ephemeral znode, kept in place and up to date.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};
use uuid::Uuid;
use zklb_zk::zookeeper_client::{Acls, Client, CreateMode, Error, Stat};
use zklb_zk::{NodePath, ZooKeeper, is_transient, pauses};

use crate::record::Record;
use crate::service::Service;

/// The pause after a write. Changes meanwhile merge into the next one.
const WRITE_GAP: Duration = Duration::from_millis(50);

/// A record in ZooKeeper. It is written again whenever it changes, and whenever it is deleted,
/// overwritten or lost with its session.
#[derive(Debug)]
pub struct Registration {
    zk: ZooKeeper,
    writer: AbortOnDropHandle<()>,
}

impl Registration {
    /// Publishes `describe` of the latest `source`, in the background. Needs a tokio runtime.
    pub fn start<T: Send + Sync + 'static>(
        service: &Service,
        source: watch::Receiver<T>,
        describe: impl Fn(&T) -> Record + Send + Sync + 'static,
    ) -> Self {
        let (zk, folder) = service.open();
        let id = Uuid::new_v4().to_string();
        let node = Node { path: format!("{folder}/{id}"), folder };
        let name = service.name().to_owned();
        let registered_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        let encode = move |value: &T| describe(value).encode(&name, &id, registered_ms);
        let writer = Writer { node, source, encode, pause: Box::new(pauses()), reported: None };
        Self { writer: AbortOnDropHandle::new(tokio::spawn(writer.run(zk.clone()))), zk }
    }

    /// Removes the record. If ZooKeeper is away, the record goes when its session times out.
    pub async fn withdraw(self) {
        self.writer.abort();
        // Ending the session also removes a node whose create is still on its way.
        self.zk.close().await;
    }
}

struct Writer<T, E> {
    node: Node,
    source: watch::Receiver<T>,
    encode: E,
    pause: Box<dyn FnMut() -> Duration + Send>,
    reported: Option<Error>,
}

impl<T, E: Fn(&T) -> Vec<u8>> Writer<T, E> {
    async fn run(mut self, zk: ZooKeeper) {
        loop {
            let Err(error) = self.keep(&zk.connected().await).await;
            if !is_transient(&error) && self.reported.as_ref() != Some(&error) {
                warn!("cannot register under {}: {error}; still trying", self.node.folder);
                self.reported = Some(error);
            }
            sleep((self.pause)()).await;
        }
    }

    async fn keep(&mut self, client: &Client) -> Result<Infallible, Error> {
        loop {
            let data = (self.encode)(&self.source.borrow_and_update());
            let written = self.node.put(client, &data).await?;
            (self.pause, self.reported) = (Box::new(pauses()), None);
            sleep(WRITE_GAP).await;

            // Under churn the next write repairs the node anyway, so only a quiet one is watched.
            if self.source.has_changed().unwrap_or(false) {
                continue;
            }
            let (stat, watcher) = client.check_and_watch_stat(&self.node.path).await?;
            if stat.is_some_and(|stat| stat.mzxid == written.mzxid) {
                tokio::select! {
                    Ok(()) = self.source.changed() => {}
                    _ = watcher.changed() => {}
                }
            }
        }
    }
}

struct Node {
    folder: NodePath,
    path: String,
}

impl Node {
    /// Leaves `data` in a node that `client`'s session owns, whatever was there.
    async fn put(&self, client: &Client, data: &[u8]) -> Result<Stat, Error> {
        match client.set_data(&self.path, data, None).await {
            Ok(stat) if stat.ephemeral_owner == client.session_id().0 => return Ok(stat),
            // The name proves nothing: this node would go with another session, or never.
            Ok(_) => client.delete(&self.path, None).await?,
            Err(Error::NoNode) => {}
            Err(error) => return Err(error),
        }
        let options = |mode: CreateMode| mode.with_acls(Acls::anyone_all());
        let create = || client.create(&self.path, data, &options(CreateMode::Ephemeral));
        let (stat, _) = match create().await {
            // Only now, because creating a folder that exists may well be forbidden.
            Err(Error::NoNode) => {
                client.mkdir(self.folder.as_str(), &options(CreateMode::Persistent)).await?;
                create().await?
            }
            created => created?,
        };
        info!("registered as {}", self.path);
        Ok(stat)
    }
}
