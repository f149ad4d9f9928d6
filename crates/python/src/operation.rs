//! A future that Python runs, by blocking a thread on it or by polling it from an event loop.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PySystemExit};
use pyo3::prelude::*;
use tokio::time::timeout;

use crate::arguments::Seconds;
use crate::error::Empty;
use crate::runtime::{Local, Runtime, is_left_behind};
use crate::wakeups::Wakeups;

/// How often a blocked thread lets Python run its signal handlers.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

/// A result that becomes a Python object once its thread has the GIL.
pub(crate) type Value = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

pub(crate) fn value<T: for<'py> IntoPyObject<'py> + Send + 'static>(result: T) -> Value {
    Box::new(|py| result.into_py_any(py))
}

/// It makes progress only while it is waited for or polled. To cancel it is to drop the future.
#[pyclass(frozen)]
pub(crate) struct Operation(Local<Mutex<Option<BoxFuture<'static, PyResult<Value>>>>>);

impl Operation {
    pub(crate) fn new<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        future: impl Future<Output = PyResult<T>> + Send + 'static,
    ) -> PyResult<Self> {
        Self::of_value(future.map_ok(value))
    }

    pub(crate) fn of_value(
        future: impl Future<Output = PyResult<Value>> + Send + 'static,
    ) -> PyResult<Self> {
        Runtime::get()?;
        Ok(Self(Local::new(Mutex::new(Some(future.boxed())))))
    }

    fn advance(&self, cx: &mut Context<'_>) -> Poll<PyResult<Value>> {
        self.0.with(|slot| {
            let mut slot = slot.lock();
            let future = slot.as_mut().ok_or_else(|| PyRuntimeError::new_err("it has ended"))?;
            let polled = future.poll_unpin(cx);
            if polled.is_ready() {
                *slot = None;
            }
            Ok(polled)
        })?
    }
}

#[pymethods]
impl Operation {
    /// Blocks without the GIL until there is a result. The `limit` raises `queue.Empty`. That cancels it, as does an
    /// exception from a signal's handler.
    #[pyo3(signature = (limit = None))]
    pub(crate) fn wait(&self, py: Python<'_>, limit: Option<Seconds>) -> PyResult<Py<PyAny>> {
        let runtime = &Runtime::get()?.tokio;
        let deadline = limit.map(|limit| Instant::now() + limit.0);
        let left = || deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let error = loop {
            let pause = left().map_or(SIGNAL_CHECK, |left| left.min(SIGNAL_CHECK));
            let step = async { timeout(pause, poll_fn(|cx| self.advance(cx))).await };
            if let Ok(outcome) = py.detach(|| runtime.block_on(step)) {
                // SystemExit ends a thread with no traceback.
                let raise =
                    |error| if is_left_behind() { PySystemExit::new_err(()) } else { error };
                return outcome.map_err(raise)?(py);
            } else if let Err(raised) = py.check_signals() {
                break raised;
            } else if left().is_some_and(|left| left.is_zero()) {
                break Empty::new_err("nothing has come in time");
            }
        };
        self.cancel()?;
        Err(error)
    }

    /// The result in a tuple, or else `None`, and then `wakeups` will give `key` when it is worth polling again.
    fn poll(
        &self,
        py: Python<'_>,
        wakeups: &Wakeups,
        key: usize,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        match self.advance(&mut Context::from_waker(&wakeups.waker(key))) {
            Poll::Ready(outcome) => Ok(Some((outcome?(py)?,))),
            Poll::Pending => Ok(None),
        }
    }

    fn cancel(&self) -> PyResult<()> {
        self.0.with(|slot| Ok(slot.lock().take())).map(drop)
    }
}
