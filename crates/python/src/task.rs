//! Work in the background that must be wound up before the interpreter exits.

use std::sync::Arc;

use futures_util::FutureExt;
use pyo3::prelude::*;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

use crate::operation::Operation;
use crate::runtime::Runtime;

/// A task that is told to stop by [`Self::stop`], when its last handle is dropped, or when the interpreter exits.
pub(crate) struct Task {
    stop: CancellationToken,
    ended: CancellationToken,
}

impl Task {
    /// `run` is given a future that completes when it is to stop.
    pub(crate) fn spawn<F: Future<Output = ()> + Send + 'static>(
        run: impl FnOnce(WaitForCancellationFutureOwned) -> F,
    ) -> PyResult<Arc<Self>> {
        let runtime = Runtime::get()?;
        let (stop, ended) = (runtime.exit.child_token(), CancellationToken::new());
        let work = run(stop.clone().cancelled_owned());
        let running = ended.clone().drop_guard();
        runtime.tokio.spawn(runtime.tasks.track_future(async move {
            work.await;
            drop(running);
        }));
        Ok(Arc::new(Self { stop, ended }))
    }

    /// A task that runs `close` when it is told to stop.
    pub(crate) fn closing(close: impl Future<Output = ()> + Send + 'static) -> PyResult<Arc<Self>> {
        Self::spawn(async |stop| {
            stop.await;
            close.await;
        })
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Tells it to stop. The operation only waits for its end, and need not be run.
    pub(crate) fn stop(&self) -> PyResult<Operation> {
        self.stop.cancel();
        Operation::new(self.ended.clone().cancelled_owned().map(Ok))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}
