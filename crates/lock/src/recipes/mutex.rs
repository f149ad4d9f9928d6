//! The mutex and the read-write lock, each of which is one queue.

use std::time::Duration;

use crate::error::Error;
use crate::guard::Guard;
use crate::layout::name::Kind;
use crate::queue::Queue;

/// One holder at a time, in order of arrival. It is not reentrant: a holder that locks again waits
/// for itself.
///
/// It shares a path with Curator's `InterProcessMutex`, or with kazoo's `Lock`.
#[derive(Clone, Debug)]
pub struct Mutex(pub(crate) Queue);

impl Mutex {
    /// Waits for the lock. It fails if ZooKeeper is not there within a session timeout; once in the
    /// queue, it sits out any outage.
    pub async fn lock(&self) -> Result<Guard, Error> {
        granted(acquire(&self.0, Kind::Mutex, None).await)
    }

    /// Takes the lock if nobody holds it or waits for it.
    pub async fn try_lock(&self) -> Result<Option<Guard>, Error> {
        self.lock_timeout(Duration::ZERO).await
    }

    /// Waits at most `timeout` for others. ZooKeeper itself gets a third of a session timeout more.
    pub async fn lock_timeout(&self, timeout: Duration) -> Result<Option<Guard>, Error> {
        acquire(&self.0, Kind::Mutex, Some(timeout)).await
    }
}

/// Many readers or one writer, in order of arrival, so neither starves. It waits and fails as a
/// [`Mutex`] does, and a `Mutex` at its path counts as a writer.
///
/// It shares a path with Curator's `InterProcessReadWriteLock`, or with kazoo's `ReadLock` and
/// `WriteLock`.
///
/// ```
/// # async fn example(locks: zklb_lock::Locks) -> Result<(), zklb_lock::Error> {
/// let index = locks.rwlock("/locks/index")?;
/// let reading = index.read().await?;
/// assert!(index.try_write().await?.is_none());
/// reading.release().await
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct RwLock(pub(crate) Queue);

impl RwLock {
    /// Takes the lock for reading, after the writers that came first.
    pub async fn read(&self) -> Result<Guard, Error> {
        granted(acquire(&self.0, Kind::Read, None).await)
    }

    /// Takes the lock for reading if no writer holds it or waits for it.
    pub async fn try_read(&self) -> Result<Option<Guard>, Error> {
        self.read_timeout(Duration::ZERO).await
    }

    /// Waits at most `timeout` for writers.
    pub async fn read_timeout(&self, timeout: Duration) -> Result<Option<Guard>, Error> {
        acquire(&self.0, Kind::Read, Some(timeout)).await
    }

    /// Takes the lock for writing, after everyone who came first.
    pub async fn write(&self) -> Result<Guard, Error> {
        granted(acquire(&self.0, Kind::Write, None).await)
    }

    /// Takes the lock for writing if nobody holds it or waits for it.
    pub async fn try_write(&self) -> Result<Option<Guard>, Error> {
        self.write_timeout(Duration::ZERO).await
    }

    /// Waits at most `timeout` for others.
    pub async fn write_timeout(&self, timeout: Duration) -> Result<Option<Guard>, Error> {
        acquire(&self.0, Kind::Write, Some(timeout)).await
    }
}

async fn acquire(
    queue: &Queue,
    kind: Kind,
    max_wait: Option<Duration>,
) -> Result<Option<Guard>, Error> {
    queue.acquire(kind, queue.context.id.as_bytes(), max_wait).await
}

/// Unwraps the outcome of a wait that had no timeout, and so ends only in a guard or an error.
pub(crate) fn granted(outcome: Result<Option<Guard>, Error>) -> Result<Guard, Error> {
    outcome?.ok_or(Error::Closed)
}
