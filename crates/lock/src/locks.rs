//! The session that locks share.

use std::sync::Arc;

use zklb_net::sys;
use zklb_zk::{Config, ZooKeeper};

use crate::error::Error;
use crate::inspect::participants;
use crate::mutex::{Mutex, RwLock};
use crate::name::Naming;
use crate::participant::Participant;
use crate::queue::Queue;
use crate::semaphore::Semaphore;
use crate::strays::Sweeper;

/// One ZooKeeper session for any number of locks. Cheap to clone.
///
/// It renews its lease with eight tiny writes per session timeout, whether or not it holds anything,
/// until it and its locks and guards are dropped.
#[derive(Clone, Debug)]
pub struct Locks {
    pub(crate) zk: ZooKeeper,
    pub(crate) sweeper: Arc<Sweeper>,
    pub(crate) naming: Naming,
    pub(crate) id: Arc<str>,
}

impl Locks {
    /// Starts connecting to the ensemble, with a session timeout of 6 s. Needs a tokio runtime.
    pub fn new(connect_string: &str) -> Result<Self, Error> {
        Ok(Self::open(Config::new(connect_string.parse()?)))
    }

    /// Like [`Self::new`], with other settings.
    pub fn open(config: Config) -> Self {
        let id = format!("{}:{}", sys::host_name(), std::process::id());
        let zk = ZooKeeper::open_leased(config);
        Self { sweeper: Sweeper::start(&zk), zk, naming: Naming::default(), id: id.into() }
    }

    /// Whose node names the locks made from now on use. The default is Curator's.
    #[must_use]
    pub fn with_naming(self, naming: Naming) -> Self {
        Self { naming, ..self }
    }

    /// What our nodes hold, to tell an operator who we are. The default is `hostname:pid`.
    #[must_use]
    pub fn with_id(self, id: &str) -> Self {
        Self { id: id.into(), ..self }
    }

    /// What our nodes hold.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The mutex at `path`.
    pub fn mutex(&self, path: &str) -> Result<Mutex, Error> {
        Queue::new(self, path).map(Mutex)
    }

    /// The read-write lock at `path`.
    pub fn rwlock(&self, path: &str) -> Result<RwLock, Error> {
        Queue::new(self, path).map(RwLock)
    }

    /// The semaphore at `path`. All its users must agree on the number of `permits`.
    pub fn semaphore(&self, path: &str, permits: usize) -> Result<Semaphore, Error> {
        Semaphore::new(Queue::new(self, path)?, permits)
    }

    /// Who holds the lock, the semaphore or the election at `path` now, as for a message after a timeout.
    pub async fn holders(&self, path: &str) -> Result<Vec<Participant>, Error> {
        Ok(participants(&self.zk, path, 0).await?.holders)
    }

    /// Loses every guard and ends the session, so that successors need not wait for its timeout.
    /// Call it before the process exits, once the protected work has stopped.
    ///
    /// A [shared](Config::shared) session goes on, without the nodes of these locks.
    pub async fn close(&self) {
        // No guard may be held once its node can be gone.
        self.zk.begin_close();
        self.sweeper.clear(&self.zk);
        self.zk.close().await;
    }
}
