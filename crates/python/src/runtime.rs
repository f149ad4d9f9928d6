//! The process's one tokio runtime, and what becomes of it at a fork and at the interpreter's exit.

use std::sync::OnceLock;
use std::thread::{self, ThreadId};
use std::time::Duration;
use std::{io, mem, process};

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

use crate::error::ForkError;

/// How long the interpreter's exit waits for ZooKeeper to confirm that the sessions have ended.
const EXIT_WAIT: Duration = Duration::from_secs(3);

/// It starts at its first use, so that a process which has only imported the module may fork.
static RUNTIME: OnceLock<io::Result<Runtime>> = OnceLock::new();
/// The process that has started the runtime. A forked child has none of its threads, and maybe locks that they held.
static OWNER: OnceLock<u32> = OnceLock::new();
/// The thread that has begun the interpreter's exit.
static EXITING: OnceLock<ThreadId> = OnceLock::new();

pub(crate) struct Runtime {
    pub(crate) tokio: tokio::runtime::Runtime,
    /// Cancelled when the interpreter exits.
    pub(crate) exit: CancellationToken,
    /// The tasks that the exit waits for.
    pub(crate) tasks: TaskTracker,
    _log: WorkerGuard,
}

impl Runtime {
    pub(crate) fn get() -> PyResult<&'static Self> {
        let pid = process::id();
        if *OWNER.get_or_init(|| pid) != pid {
            return Err(ForkError::new_err(
                "zklb was in use before this process was forked, and cannot be used in it; first use zklb after \
                 the fork, or start the process with multiprocessing's \"spawn\"",
            ));
        }
        let started = RUNTIME.get_or_init(Self::start).as_ref();
        started.map_err(|cause| PyOSError::new_err(format!("cannot start a thread: {cause}")))
    }

    fn start() -> io::Result<Self> {
        // A stderr that is stalled or broken costs lines of the log, and holds up no session.
        let queue = NonBlockingBuilder::default().buffered_lines_limit(1024);
        let (queue, _log) = queue.finish(io::stderr());
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
        let _ = log.with_writer(queue).with_ansi(false).log_internal_errors(false).try_init();
        // One thread keeps up with all that the GIL lets Python ask of it.
        let mut tokio = tokio::runtime::Builder::new_multi_thread();
        let tokio = tokio.worker_threads(1).thread_name("zklb").enable_all().build()?;
        Ok(Self { tokio, exit: CancellationToken::new(), tasks: TaskTracker::new(), _log })
    }

    /// The runtime, if this very process has started it.
    fn running() -> Option<&'static Self> {
        RUNTIME.get()?.as_ref().ok().filter(|_| OWNER.get() == Some(&process::id()))
    }
}

/// Ends every ZooKeeper session, and with that releases every lock and removes every record.
#[pyfunction]
pub(crate) fn close_all(py: Python<'_>) {
    let Some(Runtime { tokio, exit, tasks, .. }) = Runtime::running() else { return };
    EXITING.get_or_init(|| thread::current().id());
    exit.cancel();
    tasks.close();
    let _ = py.detach(|| tokio.block_on(async { timeout(EXIT_WAIT, tasks.wait()).await }));
}

/// Whether this is a daemon thread of an interpreter that is exiting.
pub(crate) fn is_left_behind() -> bool {
    EXITING.get().is_some_and(|exiting| *exiting != thread::current().id())
}

/// A value that belongs to the runtime, and so to this process. A forked child can neither use it nor drop it, which
/// would write to the sockets that it shares with its parent.
pub(crate) struct Local<T>(Option<T>);

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Some(value))
    }

    /// Calls `work` with the value, inside the runtime.
    pub(crate) fn with<R>(&self, work: impl FnOnce(&T) -> PyResult<R>) -> PyResult<R> {
        let _inside = Runtime::get()?.tokio.enter();
        self.0.as_ref().map_or_else(|| unreachable!("only `drop` takes the value"), work)
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        match Runtime::running() {
            Some(runtime) => {
                let _inside = runtime.tokio.enter();
                drop(value);
            }
            None => mem::forget(value),
        }
    }
}
