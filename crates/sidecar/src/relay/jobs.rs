//! One sidecar's jobs, on threads that it may share with others.

use std::cmp::Reverse;
use std::mem;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::Waker;

use futures_util::future::join_all;
use tokio::sync::oneshot;
use zklb_net::sys::InTransit;

use crate::relay::event_loop::{Job, Owner, Suspended};
use crate::relay::saved::SavedStream;
use crate::relay::threads::{Inboxes, RelayThreads};

#[derive(Clone)]
pub(crate) struct Jobs {
    inboxes: Arc<Inboxes>,
    owner: Owner,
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

    /// A waker that starts a [review](Self::review).
    pub(crate) fn reviewer(&self) -> Waker {
        self.inboxes.clone().into()
    }

    /// Stops the streams that another process can go on with, in batches of at most `size`. Those that were last active
    /// come first, and so are the first to go on.
    pub(crate) async fn suspend(&self, size: usize) -> Vec<Batch> {
        let mut replies = Vec::new();
        self.inboxes.command_all(|commands| {
            let (sender, reply) = oneshot::channel();
            commands.suspend.push((self.owner, sender));
            replies.push(reply);
        });
        // In a task of its own, so that no stream is dropped with a reply if the caller is cancelled.
        let jobs = self.clone();
        let collect = tokio::spawn(async move {
            let mut streams =
                Vec::from_iter(join_all(replies).await.into_iter().flatten().flatten());
            streams.sort_by_cached_key(|it| Reverse(it.saved.history.as_ref().map(|it| it.active)));
            let mut streams = streams.into_iter().peekable();
            let mut batches = Vec::new();
            while streams.peek().is_some() {
                let streams = streams.by_ref().take(size).collect();
                batches.push(Batch { streams, jobs: jobs.clone() });
            }
            batches
        });
        collect.await.unwrap_or_default()
    }
}

/// Streams that their sidecar has let go of, each with its sockets, the client's first.
pub(crate) type SavedStreams = Vec<([OwnedFd; 2], SavedStream)>;

/// Suspended streams. They go on here when this is dropped, unless it is [released](Self::release).
pub(crate) struct Batch {
    streams: Vec<Suspended>,
    jobs: Jobs,
}

impl Batch {
    pub(crate) fn len(&self) -> usize {
        self.streams.len()
    }

    /// Each stream's state, and all their sockets in the same order.
    pub(crate) fn contents(&mut self) -> (Vec<SavedStream>, Vec<BorrowedFd<'_>>) {
        let saved = self.streams.iter().map(|stream| stream.saved.clone()).collect();
        let streams = self.streams.iter_mut().filter_map(|stream| stream.job.as_transferable());
        (saved, streams.flat_map(|stream| (*stream).sockets()).collect())
    }

    /// Releases the streams to a successor in this process. That takes two spare descriptors, however many streams
    /// there are. A stream for which there are none goes on here.
    ///
    /// Their descriptors stay reserved until they are adopted, or new connections would be admitted in their place.
    pub(crate) fn into_streams(mut self) -> (SavedStreams, InTransit) {
        let mut reserved = InTransit::default();
        let mut released = Vec::new();
        self.streams.retain_mut(|Suspended { job, saved }| {
            let Some(stream) = job.as_transferable() else { return true };
            let [Ok(client), Ok(server)] = stream.sockets().map(|it| it.try_clone_to_owned())
            else {
                return true;
            };
            reserved.add(2);
            stream.release();
            released.push(([client, server], mem::take(saved)));
            false
        });
        (released, reserved)
    }

    pub(crate) fn release(mut self) {
        for mut stream in mem::take(&mut self.streams) {
            stream.job.as_transferable().into_iter().for_each(|stream| stream.release());
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if !self.streams.is_empty() {
            self.jobs.start_all(self.streams.drain(..).map(|stream| stream.job).collect());
        }
    }
}
