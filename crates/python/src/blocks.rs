//! The `with` blocks of a lock. They begin and end here because Ctrl-C can interrupt Python code at any line, and would
//! then leave the lock held.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::Seconds;
use crate::held::Held;
use crate::locks::Lock;
use crate::operation::Operation;

/// The base of `zklb.Lock`. Threads and tasks may share it, so the end of a block has to find its own grant.
#[pyclass(frozen, subclass)]
pub(crate) struct Blocks {
    lock: Py<Lock>,
    timeout: Option<Seconds>,
    /// Makes what a block is given, from a [`Held`].
    wrap: Py<PyAny>,
    open: Mutex<Open>,
}

/// Where a block begins or ends: the frame that has the `with`, and the id of its thread or task.
#[derive(FromPyObject)]
struct Place(Py<PyAny>, u64);

impl Place {
    fn of_caller(py: Python<'_>) -> PyResult<Self> {
        let frame = py.import("sys")?.call_method0("_getframe")?;
        Ok(Self(frame.unbind(), py.import("_thread")?.call_method0("get_ident")?.extract()?))
    }
}

#[derive(Default)]
struct Open {
    blocks: Vec<(Place, Py<Held>)>,
    /// How many of them have ended where nothing told which they were.
    unmatched: usize,
}

impl Open {
    /// Removes the block that ends at `place`. A generator keeps its frame and may change its thread, and an
    /// `ExitStack` does the reverse. If both have changed, the grant is kept until the other blocks have ended too.
    fn end(&mut self, place: &Place) -> Vec<(Place, Py<Held>)> {
        let same_frame = self.blocks.iter().rposition(|(began, _)| began.0.is(&place.0));
        let own =
            same_frame.or_else(|| self.blocks.iter().rposition(|(began, _)| began.1 == place.1));
        let mut ended = Vec::from_iter(own.map(|index| self.blocks.remove(index)));
        self.unmatched += usize::from(own.is_none());
        if self.unmatched >= self.blocks.len() {
            self.unmatched = 0;
            ended.append(&mut self.blocks);
        }
        ended
    }
}

#[pymethods]
impl Blocks {
    #[new]
    fn new(lock: Py<Lock>, timeout: Option<Seconds>, wrap: Py<PyAny>) -> Self {
        Self { lock, timeout, wrap, open: Mutex::default() }
    }

    #[pyo3(name = "_acquire")]
    fn acquire(&self) -> PyResult<Operation> {
        self.lock.get().acquire(self.timeout)
    }

    #[pyo3(name = "_begin")]
    fn begin(&self, py: Python<'_>, place: Place, held: Py<Held>) -> PyResult<Py<PyAny>> {
        let given = self.wrap.call1(py, (&held,)).inspect_err(|_| drop(held.get().release()))?;
        self.open.lock().blocks.push((place, held));
        Ok(given)
    }

    #[pyo3(name = "_end")]
    fn end(&self, place: Place, has_raised: bool) -> PyResult<Operation> {
        let ended = self.open.lock().end(&place);
        let releases =
            Vec::from_iter(ended.iter().map(|(_, held)| held.get().end_block(has_raised)));
        releases.into_iter().next().unwrap_or_else(|| Operation::new(async { Ok(()) }))
    }

    fn __enter__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let place = Place::of_caller(py)?;
        self.begin(py, place, self.acquire()?.wait(py, None)?.extract(py)?)
    }

    #[pyo3(signature = (raised, *_details))]
    fn __exit__(
        &self,
        py: Python<'_>,
        raised: Option<Py<PyAny>>,
        _details: &Bound<'_, PyTuple>,
    ) -> PyResult<()> {
        self.end(Place::of_caller(py)?, raised.is_some())?.wait(py, None).map(drop)
    }
}
