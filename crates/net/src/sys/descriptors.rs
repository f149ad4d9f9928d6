//! How many sockets the process can afford.

use super::system::open_files_limit;

/// Descriptors left to ZooKeeper's socket, the resolver and the application.
const SPARE: u64 = 48;
const MAX_PIPES: u64 = 32;

/// The process's limit on open files, divided among its uses. If that leaves no room for one session, the constructors
/// fail, and the error is the limit.
#[derive(Clone, Copy, Debug)]
pub struct DescriptorBudget {
    /// Connections that are admitted, shaking hands or being refused.
    pub connections: usize,
    /// The most connections that are admitted. This is fewer than `connections`, so that a full server can still refuse
    /// the rest with a reason.
    pub admitted: u32,
    /// The most pipes that a relay may open for splicing bulk data.
    pub pipes: usize,
}

impl DescriptorBudget {
    /// For a server, whose connections have one socket each.
    pub fn for_server() -> Result<Self, u64> {
        Self::new(1, SPARE, 0)
    }

    /// For a relay, whose streams have a socket at each end, and whose `threads` have two descriptors each.
    pub fn for_relay(threads: usize) -> Result<Self, u64> {
        Self::new(2, SPARE + 2 * threads as u64, MAX_PIPES)
    }

    fn new(each: u64, spare: u64, max_pipes: u64) -> Result<Self, u64> {
        let limit = open_files_limit();
        let pipes = max_pipes.min(limit / 16);
        let all = u32::try_from(limit.saturating_sub(spare + 2 * pipes) / each).unwrap_or(u32::MAX);
        match all - all.div_ceil(8).min(256) {
            0 => Err(limit),
            admitted => Ok(Self { connections: all as usize, admitted, pipes: pipes as usize }),
        }
    }
}
