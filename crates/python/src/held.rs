//! A lock's guard, which several of Python's threads and tasks may use while one of them releases it.

use std::sync::Arc;

use pyo3::prelude::*;
use tokio::sync::RwLock;
use tokio::task::{JoinError, JoinHandle};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zklb_lock::Guard;

use crate::arguments::Payload;
use crate::error::{Error, LockLost, of_lock};
use crate::operation::Operation;
use crate::runtime::Local;
use crate::task::Task;

#[pyclass(frozen)]
pub(crate) struct Held {
    #[pyo3(get)]
    token: u64,
    shared: Local<Arc<Shared>>,
}

/// Whatever borrows the guard runs as a task, so that an event loop which is blocked cannot hold up the release.
struct Shared {
    guard: RwLock<Option<Guard>>,
    released: CancellationToken,
    _session: Arc<Task>,
}

impl Held {
    pub(crate) fn new(guard: Guard, session: Arc<Task>) -> Self {
        let token = guard.token();
        let guard = RwLock::new(Some(guard));
        let shared = Shared { guard, released: CancellationToken::new(), _session: session };
        Self { token, shared: Local::new(Arc::new(shared)) }
    }

    fn start_release(&self) -> PyResult<JoinHandle<Result<(), zklb_lock::Error>>> {
        self.shared.with(|shared| {
            let shared = shared.clone();
            shared.released.cancel();
            Ok(tokio::spawn(async move {
                let Some(guard) = shared.guard.write().await.take() else { return Ok(()) };
                guard.release().await
            }))
        })
    }
}

fn outcome_of(
    task: impl Future<Output = Result<Result<(), zklb_lock::Error>, JoinError>> + Send + 'static,
) -> PyResult<Operation> {
    Operation::new(async move {
        task.await.map_err(|cause| Error::new_err(cause.to_string()))?.map_err(of_lock)
    })
}

#[pymethods]
impl Held {
    fn is_held(&self) -> PyResult<bool> {
        self.shared.with(|shared| {
            let guard = shared.guard.try_read().ok().filter(|_| !shared.released.is_cancelled());
            Ok(guard.is_some_and(|guard| guard.as_ref().is_some_and(Guard::is_held)))
        })
    }

    /// Waits until it is lost or released.
    fn lost(&self) -> PyResult<Operation> {
        self.shared.with(|shared| {
            let shared = shared.clone();
            outcome_of(AbortOnDropHandle::new(tokio::spawn(async move {
                if let Some(guard) = &*shared.guard.read().await {
                    shared.released.run_until_cancelled(guard.lost()).await;
                }
                Ok(())
            })))
        })
    }

    fn write(&self, path: String, data: Payload) -> PyResult<Operation> {
        self.shared.with(|shared| {
            let shared = shared.clone();
            outcome_of(AbortOnDropHandle::new(tokio::spawn(async move {
                let guard = shared.guard.read().await;
                guard.as_ref().ok_or(zklb_lock::Error::Lost)?.write(&path, &data.0).await
            })))
        })
    }

    /// Releases it. The operation only waits for ZooKeeper to confirm that, and need not be run.
    pub(crate) fn release(&self) -> PyResult<Operation> {
        outcome_of(self.start_release()?)
    }

    /// Releases it at the end of a block, which fails if it has been lost, unless the block has raised already.
    pub(crate) fn end_block(&self, has_raised: bool) -> PyResult<Operation> {
        let was_lost =
            !self.is_held()? && self.shared.with(|it| Ok(!it.released.is_cancelled()))?;
        let release = self.start_release()?;
        if was_lost && !has_raised {
            return Err(LockLost::new_err("the lock was lost before the end of its block"));
        }
        // A release that is not confirmed is no failure of the block, whose work was done under the lock.
        Operation::new(async move {
            let _ = release.await;
            Ok(())
        })
    }
}
