//! How many sockets the process can afford. All of its servers and listeners draw on one budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Notify;

use super::system::open_files_limit;

/// Descriptors left to ZooKeeper's socket, the resolver, the admin port and the application.
const SPARE: u64 = 48;
const MAX_PIPES: u64 = 32;
/// What each server or listener takes besides its connections: its ports, their copies in a hand-over, and its checks.
const PER_HOLDER: usize = 8;

/// The descriptors that all holders in the process have reserved.
static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// One server's or listener's view of the process's limit on open files. Clones are the same holder.
///
/// If the limit leaves no room for one session, the constructors fail, and the error is the limit.
#[derive(Clone, Debug)]
pub struct DescriptorBudget(Arc<Holder>);

#[derive(Debug)]
struct Holder {
    /// The descriptors of one connection.
    each: usize,
    max_connections: usize,
    max_admitted: u32,
    connections: AtomicUsize,
    emptied: Notify,
}

/// The descriptors of one connection, which are given back when this is dropped.
#[derive(Debug)]
pub struct Reservation(Arc<Holder>);

/// Descriptors that belong to no holder, such as those on their way from another process. They stay reserved until
/// this is dropped.
#[derive(Debug, Default)]
pub struct SetAside(usize);

impl SetAside {
    /// Reserves `count` of them.
    pub fn new(count: usize) -> Self {
        RESERVED.fetch_add(count, Ordering::Relaxed);
        Self(count)
    }

    /// Reserves `count` for something that can be done without, unless half of the process's limit is taken.
    pub fn if_plentiful(count: usize) -> Option<Self> {
        DescriptorBudget::is_plentiful().then(|| Self::new(count))
    }

    /// Gives up to `count` back.
    pub fn remove(&mut self, count: usize) {
        let count = count.min(self.0);
        RESERVED.fetch_sub(count, Ordering::Relaxed);
        self.0 -= count;
    }
}

impl Drop for SetAside {
    fn drop(&mut self) {
        self.remove(self.0);
    }
}

impl DescriptorBudget {
    /// For a server, whose connections have one socket each.
    pub fn for_server() -> Result<Self, u64> {
        Self::new(1, SPARE)
    }

    /// For a relay, whose streams have a socket at each end, and whose `threads` have two descriptors each.
    pub fn for_relay(threads: usize) -> Result<Self, u64> {
        Self::new(2, SPARE + 2 * (threads + Self::pipes()) as u64)
    }

    /// The most pipes that the process may open for splicing bulk data.
    pub fn pipes() -> usize {
        MAX_PIPES.min(open_files_limit() / 16) as usize
    }

    /// Whether less than half of the process's limit is taken.
    pub fn is_plentiful() -> bool {
        RESERVED.load(Ordering::Relaxed) as u64 + SPARE < open_files_limit() / 2
    }

    fn new(each: usize, spare: u64) -> Result<Self, u64> {
        let limit = open_files_limit();
        let all = u32::try_from(limit.saturating_sub(spare) / each as u64).unwrap_or(u32::MAX);
        let max_admitted = all - all.div_ceil(8).min(256);
        if max_admitted == 0 {
            return Err(limit);
        }
        RESERVED.fetch_add(PER_HOLDER, Ordering::Relaxed);
        Ok(Self(Arc::new(Holder {
            each,
            max_connections: all as usize,
            max_admitted,
            connections: AtomicUsize::new(0),
            emptied: Notify::new(),
        })))
    }

    /// The most connections that are admitted while no other holder has any. Some more can be open, so that a full
    /// server can still refuse the rest with a reason.
    pub fn max_admitted(&self) -> u32 {
        self.0.max_admitted
    }

    /// The most connections that this holder may have admitted, given what the others hold now.
    pub fn room(&self) -> u32 {
        (self.0.max_admitted as usize).saturating_sub(self.held_by_others()) as u32
    }

    /// Whether the process has no descriptors left even for a connection that is only to be refused.
    pub fn is_exhausted(&self) -> bool {
        self.connections() + self.held_by_others() >= self.0.max_connections
    }

    /// This holder's open connections.
    pub fn connections(&self) -> usize {
        self.0.connections.load(Ordering::Acquire)
    }

    /// Counts a connection, whether or not there is room for it.
    pub fn reserve(&self) -> Reservation {
        RESERVED.fetch_add(self.0.each, Ordering::Relaxed);
        self.0.connections.fetch_add(1, Ordering::Relaxed);
        Reservation(self.0.clone())
    }

    /// Waits until this holder has no connections.
    pub async fn emptied(&self) {
        loop {
            let emptied = self.0.emptied.notified();
            if self.connections() == 0 {
                return;
            }
            emptied.await;
        }
    }

    /// What the other holders have reserved, in connections of this one.
    fn held_by_others(&self) -> usize {
        let own = PER_HOLDER + self.connections() * self.0.each;
        RESERVED.load(Ordering::Relaxed).saturating_sub(own).div_ceil(self.0.each)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0.each, Ordering::Relaxed);
        if self.0.connections.fetch_sub(1, Ordering::Release) == 1 {
            self.0.emptied.notify_waiters();
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        RESERVED.fetch_sub(PER_HOLDER, Ordering::Relaxed);
    }
}
