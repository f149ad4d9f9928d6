//! Locks, semaphores and elections.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use pyo3::prelude::*;
use zklb_client::Bytes;
use zklb_election::{Candidate, Observer};
use zklb_lock::{Guard, LeaderLatch, Mutex, Naming, RwLock, Semaphore};

use crate::arguments::{Ensemble, Payload, Seconds};
use crate::error::{LockTimeout, invalid, of_lock};
use crate::feed::Feed;
use crate::held::Held;
use crate::operation::Operation;
use crate::runtime::{Local, Runtime};
use crate::task::Task;

/// Its session lasts until it is closed, or until it and all that was made from it are dropped.
#[pyclass(frozen)]
pub(crate) struct Locks(Local<(zklb_lock::Locks, Arc<Task>)>);

impl Locks {
    fn lock(
        &self,
        path: &str,
        recipe: impl FnOnce(&zklb_lock::Locks) -> Result<Recipe, zklb_lock::Error>,
    ) -> PyResult<Lock> {
        self.0.with(|(locks, session)| {
            let recipe = recipe(locks).map_err(of_lock)?;
            Ok(Lock { path: path.into(), recipe: Local::new((recipe, session.clone())) })
        })
    }

    fn observer(&self, path: &str) -> PyResult<(Observer, Arc<Task>)> {
        self.0.with(|(locks, session)| {
            let observer = Observer::with_session(locks.session().clone(), path);
            Ok((observer.map_err(of_lock)?, session.clone()))
        })
    }
}

#[pymethods]
impl Locks {
    #[new]
    fn new(ensemble: Ensemble, naming: &str, id: Option<&str>) -> PyResult<Self> {
        let naming = match naming {
            "curator" => Naming::Curator,
            "kazoo" => Naming::Kazoo,
            _ => {
                return Err(invalid(format!("naming is \"curator\" or \"kazoo\", not {naming:?}")));
            }
        };
        let _inside = Runtime::get()?.tokio.enter();
        let mut locks = zklb_lock::Locks::open(ensemble.config()?).with_naming(naming);
        if let Some(id) = id {
            locks = locks.with_id(id);
        }
        let to_close = locks.clone();
        let session = Task::closing(async move { to_close.close().await })?;
        Ok(Self(Local::new((locks, session))))
    }

    fn mutex(&self, path: &str) -> PyResult<Lock> {
        self.lock(path, |locks| locks.mutex(path).map(Recipe::Mutex))
    }

    fn read_lock(&self, path: &str) -> PyResult<Lock> {
        self.lock(path, |locks| locks.rwlock(path).map(Recipe::Read))
    }

    fn write_lock(&self, path: &str) -> PyResult<Lock> {
        self.lock(path, |locks| locks.rwlock(path).map(Recipe::Write))
    }

    fn semaphore(&self, path: &str, permits: usize) -> PyResult<Lock> {
        self.lock(path, |locks| locks.semaphore(path, permits).map(Recipe::Permit))
    }

    fn leadership(&self, path: &str, value: Payload) -> PyResult<Lock> {
        self.lock(path, |locks| Ok(Recipe::Leader(locks.leader_latch(path)?, value.0)))
    }

    fn candidates(&self, path: &str) -> PyResult<Operation> {
        let (observer, session) = self.observer(path)?;
        Operation::new(async move {
            let _session = session;
            let candidates = observer.candidates().await.map_err(of_lock)?;
            Ok(Vec::from_iter(candidates.into_iter().map(value_and_term)))
        })
    }

    fn leaders(&self, path: &str) -> PyResult<Feed> {
        let (observer, session) = self.observer(path)?;
        let leaders = observer.leaders().map_ok(move |leader| {
            let _session = &session;
            leader.map(value_and_term)
        });
        Ok(Feed::new(leaders, of_lock))
    }

    fn close(&self) -> PyResult<Operation> {
        self.0.with(|(_, session)| session.stop())
    }
}

fn value_and_term(candidate: Candidate) -> (Vec<u8>, u64) {
    (candidate.value, candidate.term)
}

#[derive(Clone)]
enum Recipe {
    Mutex(Mutex),
    Read(RwLock),
    Write(RwLock),
    Permit(Semaphore),
    Leader(LeaderLatch, Bytes),
}

impl Recipe {
    async fn acquire(&self) -> Result<Guard, zklb_lock::Error> {
        match self {
            Self::Mutex(mutex) => mutex.lock().await,
            Self::Read(lock) => lock.read().await,
            Self::Write(lock) => lock.write().await,
            Self::Permit(semaphore) => semaphore.acquire().await,
            Self::Leader(latch, value) => latch.acquire(value).await,
        }
    }

    async fn acquire_within(&self, timeout: Duration) -> Result<Option<Guard>, zklb_lock::Error> {
        match self {
            Self::Mutex(mutex) => mutex.lock_timeout(timeout).await,
            Self::Read(lock) => lock.read_timeout(timeout).await,
            Self::Write(lock) => lock.write_timeout(timeout).await,
            Self::Permit(semaphore) => semaphore.acquire_timeout(timeout).await,
            Self::Leader(latch, value) => latch.acquire_timeout(value, timeout).await,
        }
    }
}

/// Anything that can be acquired.
#[pyclass(frozen)]
pub(crate) struct Lock {
    path: Arc<str>,
    recipe: Local<(Recipe, Arc<Task>)>,
}

impl Lock {
    pub(crate) fn acquire(&self, timeout: Option<Seconds>) -> PyResult<Operation> {
        let (recipe, session) = self.recipe.with(|it| Ok(it.clone()))?;
        let path = self.path.clone();
        Operation::new(async move {
            let guard = match timeout {
                Some(Seconds(timeout)) => recipe.acquire_within(timeout).await,
                None => recipe.acquire().await.map(Some),
            };
            let timed_out = || LockTimeout::new_err(format!("{path} is still held by others"));
            Ok(Held::new(guard.map_err(of_lock)?.ok_or_else(timed_out)?, session))
        })
    }
}
