//! The entry point: a session from which locks are made.

use zklb_net::sys;
use zklb_zk::{Config, ZooKeeper};

use crate::context::Context;
use crate::context::orphans::Sweeper;
use crate::error::Error;
use crate::inspect::Inspector;
use crate::layout::name::Naming;
use crate::layout::participant::Participant;
use crate::queue::Queue;
use crate::recipes::latch::LeaderLatch;
use crate::recipes::mutex::{Mutex, RwLock};
use crate::recipes::semaphore::Semaphore;

/// One ZooKeeper session for any number of locks. Cheap to clone.
///
/// It renews its lease with eight tiny writes per session timeout, whether or not it holds anything,
/// until it and its locks and guards are dropped.
#[derive(Clone, Debug)]
pub struct Locks(Context);

impl Locks {
    /// Starts connecting to the ensemble, with a session timeout of 6 s. Needs a tokio runtime.
    pub fn new(connect_string: &str) -> Result<Self, Error> {
        Ok(Self::open(Config::new(connect_string.parse()?)))
    }

    /// Starts connecting with the given settings. Needs a tokio runtime.
    pub fn open(config: Config) -> Self {
        let id = format!("{}:{}", sys::host_name(), std::process::id());
        let zk = ZooKeeper::open_leased(config);
        Self(Context { sweeper: Sweeper::start(&zk), zk, naming: Naming::default(), id: id.into() })
    }

    /// Sets whose node names are used by the locks that are made from now on. The default is Curator's.
    #[must_use]
    pub fn with_naming(self, naming: Naming) -> Self {
        Self(Context { naming, ..self.0 })
    }

    /// Sets the data of our nodes, which tells an operator who we are. The default is `hostname:pid`.
    #[must_use]
    pub fn with_id(self, id: &str) -> Self {
        Self(Context { id: id.into(), ..self.0 })
    }

    /// The data of our nodes.
    pub fn id(&self) -> &str {
        &self.0.id
    }

    /// The session, for reading other znodes. A read on it sees every write that was made before a lock was granted.
    pub fn session(&self) -> &ZooKeeper {
        &self.0.zk
    }

    /// The mutex at `path`.
    pub fn mutex(&self, path: &str) -> Result<Mutex, Error> {
        Queue::new(&self.0, path).map(Mutex)
    }

    /// The read-write lock at `path`.
    pub fn rwlock(&self, path: &str) -> Result<RwLock, Error> {
        Queue::new(&self.0, path).map(RwLock)
    }

    /// The semaphore at `path`. All its users must agree on the number of `permits`.
    pub fn semaphore(&self, path: &str, permits: usize) -> Result<Semaphore, Error> {
        Semaphore::new(Queue::new(&self.0, path)?, permits)
    }

    /// The leader latch at `path`.
    pub fn leader_latch(&self, path: &str) -> Result<LeaderLatch, Error> {
        Queue::new(&self.0, path).map(LeaderLatch)
    }

    /// Who holds the lock, the semaphore or the election at `path` now, as for a message after a timeout.
    pub async fn holders(&self, path: &str) -> Result<Vec<Participant>, Error> {
        Ok(Inspector::new(self.0.zk.clone(), path)?.participants(0).await?.holders)
    }

    /// Makes every guard lose its lock and ends the session, so that successors need not wait for its timeout. Call it
    /// before the process exits, once the protected work has stopped.
    ///
    /// A [shared](Config::shared) session goes on, without the nodes of these locks.
    pub async fn close(&self) {
        // The lease ends first, so that no guard says "held" after its node may have been deleted.
        self.0.zk.begin_close();
        self.0.sweeper.clear(&self.0.zk);
        self.0.zk.close().await;
    }
}
