//! A counting semaphore, laid out as Curator's or kazoo's.
//!
//! Waiters queue as for a mutex, which is called the *gate*. Only the holder of the gate adds its node to the permits'
//! folder and watches that folder, so a release wakes one waiter however many there are.

use std::pin::{Pin, pin};
use std::time::Duration;

use tokio::time::timeout;
use zklb_zk::{Client, CreateMode, Error as ZkError, watch_children};

use crate::error::Error;
use crate::guard::Guard;
use crate::layout::name::{CURATOR_FOLDERS, Contender, Kind, Naming, is_kazoo_permit, kazoo_gate};
use crate::queue::Queue;
use crate::recipes::mutex::granted;
use crate::ticket::QueueFolder;
use crate::wait::{timer, while_reachable};

/// At most a set number of holders, admitted in order of arrival. It waits and fails as a
/// [`Mutex`](crate::Mutex) does.
///
/// It shares a path with Curator's `InterProcessSemaphoreV2`, or with kazoo's `Semaphore`. With kazoo's
/// naming the folder holds the number of permits, and any other is [`Error::PermitsMismatch`].
///
/// ```
/// # async fn example(locks: zklb_lock::Locks) -> Result<(), zklb_lock::Error> {
/// let permit = locks.semaphore("/locks/imports", 3)?.acquire().await?;
/// permit.release().await
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Semaphore {
    gate: Queue,
    holders: Queue,
    permits: usize,
}

impl Semaphore {
    pub(crate) fn new(Queue { context, folder, .. }: Queue, permits: usize) -> Result<Self, Error> {
        if permits == 0 {
            return Err(Error::Invalid("a semaphore needs at least one permit"));
        }
        let top = folder.top;
        let [gate, holders] = match context.naming {
            Naming::Curator => CURATOR_FOLDERS.map(|name| top.child(name)),
            Naming::Kazoo => [kazoo_gate(&top), Ok(top.clone())],
        };
        let queue = |path| Queue::in_folder(&context, QueueFolder { path, top: top.clone() });
        Ok(Self { gate: queue(gate?), holders: queue(holders?), permits })
    }

    /// Waits for a permit.
    pub async fn acquire(&self) -> Result<Guard, Error> {
        granted(self.wait(None).await)
    }

    /// Takes a permit if one is free.
    pub async fn try_acquire(&self) -> Result<Option<Guard>, Error> {
        self.wait(Some(Duration::ZERO)).await
    }

    /// Waits at most `timeout` for a permit.
    pub async fn acquire_timeout(&self, timeout: Duration) -> Result<Option<Guard>, Error> {
        self.wait(Some(timeout)).await
    }

    async fn wait(&self, max_wait: Option<Duration>) -> Result<Option<Guard>, Error> {
        let zk = &self.gate.context.zk;
        let id = self.gate.context.id.as_bytes();
        let at_the_gate = timer(max_wait);
        let mut give_up = pin!(timer(max_wait));
        // Others hold the gate for a moment even when permits are free. So after its timeout a waiter stays at the gate
        // a little longer, unless all permits are taken.
        let mut give_up_at_the_gate = pin!(async {
            at_the_gate.await;
            let _ =
                timeout(zk.session_timeout() / 6, self.until(|names| names.len() >= self.permits))
                    .await;
        });
        let wait = async {
            self.check_layout().await?;
            self.check_permits().await?;
            while let Some(gate) =
                self.gate.reach_front(Kind::Mutex, id, give_up_at_the_gate.as_mut()).await?
            {
                let (ticket, names) = self.holders.take_ticket(Kind::Permit, id).await?;
                if ticket.node.session != gate.node.session {
                    continue;
                }
                match self.admitted(&ticket.node.name, names, give_up.as_mut()).await? {
                    None => break,
                    Some(false) => {}
                    Some(true) => {
                        if let Some(guard) = Guard::claim(zk, ticket).await {
                            return Ok(Some(guard));
                        }
                    }
                }
            }
            Ok(None)
        };
        while_reachable(zk, max_wait, wait).await
    }

    /// Waits until the permit `ours` is granted, which gives `Some(true)`, or its node is gone, which gives
    /// `Some(false)`. Returns `None` if `give_up` completes first.
    async fn admitted(
        &self,
        ours: &String,
        mut names: Vec<String>,
        give_up: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<Option<bool>, Error> {
        let decided = |names: &[String]| names.len() <= self.permits || !names.contains(ours);
        if !decided(&names) {
            tokio::select! {
                biased;
                () = give_up => return Ok(None),
                later = self.until(decided) => names = later?,
            }
        }
        Ok(Some(names.contains(ours)))
    }

    /// Watches the holders until their names satisfy `condition`.
    async fn until(&self, condition: impl Fn(&[String]) -> bool) -> Result<Vec<String>, Error> {
        let path = &self.holders.folder.path;
        let condition = &condition;
        let watch = |client| async move {
            loop {
                match watch_children(&client, path).await? {
                    (names, _) if condition(&names) => return Ok(names),
                    (_, watcher) => watcher.changed().await,
                };
            }
        };
        let zk = &self.gate.context.zk;
        zk.retry(watch).await.map_err(|error| Error::from_zookeeper(zk, error, path))
    }

    /// Fails if the folder holds another number of permits than ours. kazoo stores that number as the folder's data,
    /// and ignores data that is no number. Curator stores none.
    async fn check_permits(&self) -> Result<(), Error> {
        if self.gate.context.naming == Naming::Curator {
            return Ok(());
        }
        let zk = &self.gate.context.zk;
        let top = &self.gate.folder.top;
        let data = zk.retry(|client| async move { self.read_or_store_permits(&client).await });
        let data = data.await.map_err(|error| Error::from_zookeeper(zk, error, top))?;
        match String::from_utf8_lossy(&data).trim().parse() {
            Ok(stored) if stored != self.permits => {
                Err(Error::PermitsMismatch { path: top.to_string(), stored, permits: self.permits })
            }
            _ => Ok(()),
        }
    }

    /// Reads the folder's data. If the folder is missing or has no data, our number of permits is stored first.
    async fn read_or_store_permits(&self, client: &Client) -> Result<Vec<u8>, ZkError> {
        let top = &self.gate.folder.top;
        let ours = self.permits.to_string().into_bytes();
        loop {
            let stored = match client.get_data(top.as_str()).await {
                Ok((data, _)) if !data.is_empty() => return Ok(data),
                Ok((_, stat)) => {
                    match client.set_data(top.as_str(), &ours, Some(stat.version)).await {
                        // Taking a permit needs no right to write to the folder.
                        Err(ZkError::NoAuth) => return Ok(Vec::new()),
                        outcome => outcome.map(drop),
                    }
                }
                Err(ZkError::NoNode) => {
                    client.create(top.as_str(), &ours, CreateMode::Persistent).await.map(drop)
                }
                Err(error) => Err(error),
            };
            match stored {
                Ok(()) => return Ok(ours),
                // Somebody else was first.
                Err(ZkError::BadVersion | ZkError::NodeExists) => {}
                Err(ZkError::NoNode) => {
                    client.mkdir(top.parent().unwrap_or_default().as_str()).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Fails if the path is used with the other naming, or by a lock of Curator or kazoo, since neither would wait for
    /// us. Curator keeps two folders at a semaphore's path, and kazoo keeps its holders there.
    async fn check_layout(&self) -> Result<(), Error> {
        let top = &self.gate.folder.top;
        let is_curators = |name: &str| CURATOR_FOLDERS.contains(&name);
        let (is_foreign, theirs, advice): (&(dyn Fn(&str) -> bool + Sync), _, _) =
            match self.gate.context.naming {
                Naming::Curator => {
                    (&is_kazoo_permit, "kazoo", "use kazoo's naming, or another path")
                }
                Naming::Kazoo => {
                    (&is_curators, "Curator's semaphore", "use Curator's naming, or another path")
                }
            };
        let conflict = |node: &str, theirs, advice| {
            Err(Error::OtherNaming { path: top.to_string(), node: node.into(), theirs, advice })
        };
        for name in self.gate.children(top).await? {
            match Contender::parse(&name) {
                Some(peer) if !peer.is_zklb() => {
                    return conflict(&name, peer.recipe.name(), "use that recipe, or another path");
                }
                _ if is_foreign(&name) => return conflict(&name, theirs, advice),
                _ => {}
            }
        }
        Ok(())
    }
}
