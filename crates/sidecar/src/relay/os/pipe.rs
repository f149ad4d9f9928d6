//! The pipes through which Linux splices bulk from one socket to another, without a copy.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use mio::net::TcpStream;
use parking_lot::Mutex;
use rustix::io::{Errno, read, write};
use rustix::pipe::{PIPE_BUF, PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use zklb_net::sys::DescriptorBudget;

const SIZE: usize = 1 << 20;
/// Linux lets a user's pipes have 64 MiB, and shrinks that user's new ones once they do.
const MAX_EMPTY: usize = 8;

static POOL: LazyLock<Mutex<Pool>> =
    LazyLock::new(|| Mutex::new(Pool { empty: Vec::new(), unmade: DescriptorBudget::pipes() }));

struct Pool {
    empty: Vec<(OwnedFd, OwnedFd)>,
    /// How many more pipes the budget of descriptors allows.
    unmade: usize,
}

/// A pipe on loan, which goes back when this is dropped.
pub(crate) struct Pipe {
    ends: Option<(OwnedFd, OwnedFd)>,
    len: usize,
}

impl Pipe {
    /// Takes a pipe from the pool. `None` while all that the budget allows are in use.
    pub(crate) fn borrow() -> Option<Self> {
        let mut pool = POOL.lock();
        let ends = pool.empty.pop().or_else(|| {
            let unmade = pool.unmade.checked_sub(1)?;
            let ends = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
            // If this fails the pipe stays small, which only costs more system calls.
            let _ = fcntl_setpipe_size(&ends.0, SIZE);
            pool.unmade = unmade;
            Some(ends)
        })?;
        Some(Self { ends: Some(ends), len: 0 })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Puts `head` into the empty pipe, and returns whether it has. It takes all or nothing.
    pub(crate) fn begin_with(&mut self, head: &[u8]) -> bool {
        if let Some((_, inlet)) = self.ends.as_ref().filter(|_| head.len() <= PIPE_BUF) {
            self.len = write(inlet, head).unwrap_or(0);
        }
        !self.is_empty()
    }

    /// Adds `most` bytes at most, and returns how many.
    pub(crate) fn fill(&mut self, from: &TcpStream, most: usize) -> io::Result<usize> {
        let Some((_, inlet)) = &self.ends else { return Ok(0) };
        let read = splice(from, None, inlet, None, SIZE.min(most), SpliceFlags::NONBLOCK)?;
        self.len += read;
        Ok(read)
    }

    /// Empties it. Nobody else reads it, so one read gives all that it has.
    pub(crate) fn read_all(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        if let Some((outlet, _)) = &self.ends {
            self.len -= read(outlet, &mut bytes).unwrap_or(0);
        }
        bytes
    }

    pub(crate) fn drain(&mut self, to: &TcpStream) -> io::Result<usize> {
        let Some((outlet, _)) = &self.ends else { return Ok(0) };
        // A splice that meets a reset half way swallows it, and leaves the error of an orderly close.
        let as_reset = |errno| if errno == Errno::PIPE { Errno::CONNRESET } else { errno };
        let written =
            splice(outlet, None, to, None, self.len, SpliceFlags::NONBLOCK).map_err(as_reset)?;
        self.len -= written;
        Ok(written)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        let mut pool = POOL.lock();
        // What one stream has left in a pipe must never reach another.
        match self.ends.take().filter(|_| self.is_empty() && pool.empty.len() < MAX_EMPTY) {
            Some(ends) => pool.empty.push(ends),
            None => pool.unmade += 1,
        }
    }
}
