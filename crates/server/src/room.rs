//! How many sockets the process can afford.

use rustix::process::{Resource, getrlimit};

use crate::error::BindError;

/// Descriptors left to ZooKeeper's socket, the resolver and the application.
const SPARE: u64 = 48;
const MAX_PIPES: u64 = 32;

/// The process's limit on open files, divided up.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// Sessions, and connections that are shaking hands or being refused.
    pub sockets: usize,
    /// Fewer than `sockets`, so that a full server can still say so.
    pub(crate) sessions: u32,
    /// Those that streams may borrow for bulk.
    pub pipes: usize,
}

impl Room {
    pub(crate) fn for_sessions() -> Result<Self, BindError> {
        Self::new(1, SPARE, 0)
    }

    /// A stream has a socket at each end, and each of the `threads` that relay has two descriptors.
    pub fn for_streams(threads: usize) -> Result<Self, BindError> {
        Self::new(2, SPARE + 2 * threads as u64, MAX_PIPES)
    }

    fn new(each: u64, spare: u64, max_pipes: u64) -> Result<Self, BindError> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let pipes = max_pipes.min(limit / 16);
        let sockets =
            u32::try_from(limit.saturating_sub(spare + 2 * pipes) / each).unwrap_or(u32::MAX);
        match sockets - sockets.div_ceil(8).min(256) {
            0 => Err(BindError::Descriptors(limit)),
            sessions => Ok(Self { sockets: sockets as usize, sessions, pipes: pipes as usize }),
        }
    }
}
