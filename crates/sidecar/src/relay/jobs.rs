//! One sidecar's jobs, on threads that it may share with others.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::relay::event_loop::{Job, Owner};
use crate::relay::threads::{Inboxes, RelayThreads};

#[derive(Clone)]
pub(crate) struct Jobs {
    pub(super) inboxes: Arc<Inboxes>,
    pub(super) owner: Owner,
}

/// Dropping this drops the sidecar's jobs, and ends the threads if nobody else has them.
pub(crate) struct OwnedJobs {
    pub(crate) jobs: Jobs,
    _threads: Arc<RelayThreads>,
}

impl OwnedJobs {
    pub(crate) fn new(threads: Arc<RelayThreads>) -> Self {
        static OWNERS: AtomicU32 = AtomicU32::new(0);
        let owner = Owner(OWNERS.fetch_add(1, Ordering::Relaxed));
        Self { jobs: Jobs { inboxes: threads.inboxes.clone(), owner }, _threads: threads }
    }
}

impl Drop for OwnedJobs {
    fn drop(&mut self) {
        self.jobs.inboxes.command_all(|commands| commands.cut.push(self.jobs.owner));
    }
}

impl Jobs {
    pub(crate) fn start(&self, job: impl Job + 'static) {
        self.start_all(vec![Box::new(job)]);
    }

    /// Starts all of `jobs` on the event loop whose turn it is.
    pub(crate) fn start_all(&self, jobs: Vec<Box<dyn Job>>) {
        let jobs = jobs.into_iter().map(|job| (self.owner, job));
        self.inboxes.command(self.inboxes.next(), |commands| commands.jobs.extend(jobs));
    }

    /// Has every job advanced soon, so that those whose guard no longer holds end.
    pub(crate) fn review(&self) {
        self.inboxes.review();
    }
}
