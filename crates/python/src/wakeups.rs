//! Tells an event loop which operations to poll again, through a socket, so that waking takes no GIL.

use std::io::{Read, Write};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::runtime::Runtime;

/// Its descriptor is readable while there are keys to take.
#[pyclass(frozen)]
pub(crate) struct Wakeups(Arc<Queue>);

struct Queue {
    keys: Mutex<Vec<usize>>,
    reader: UnixStream,
    writer: UnixStream,
}

struct KeyWaker {
    queue: Arc<Queue>,
    key: usize,
}

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        let is_first = {
            let mut keys = self.queue.keys.lock();
            keys.push(self.key);
            keys.len() == 1
        };
        if is_first {
            // This fails only if the socket is full, and then it is readable anyway.
            let _ = (&self.queue.writer).write(&[0]);
        }
    }
}

impl Wakeups {
    pub(crate) fn waker(&self, key: usize) -> Waker {
        Arc::new(KeyWaker { queue: self.0.clone(), key }).into()
    }
}

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Self(Arc::new(Queue { keys: Mutex::default(), reader, writer })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    fn take(&self) -> PyResult<Vec<usize>> {
        // A forked child must not read the byte that is meant for its parent.
        Runtime::get()?;
        let _ = (&self.0.reader).read(&mut [0; 64]);
        Ok(mem::take(&mut self.0.keys.lock()))
    }
}
