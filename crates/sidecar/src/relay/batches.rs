//! Taking a sidecar's streams off their event loops for a successor, a few at a time, while the rest go on.

use std::mem;
use std::os::fd::{BorrowedFd, OwnedFd};

use tokio::sync::oneshot;

use crate::relay::event_loop::Job;
use crate::relay::jobs::Jobs;
use crate::relay::saved::SavedStream;

/// Streams that their sidecar has let go of, each with its sockets, the client's first.
pub(crate) type SavedStreams = Vec<([OwnedFd; 2], SavedStream)>;

/// One pass over the streams that another process can go on with. It may miss those that start meanwhile.
pub(crate) struct Batches {
    jobs: Jobs,
    size: usize,
    thread: usize,
    next_key: usize,
}

/// Asks an event loop to suspend up to `size` streams of `jobs`, from `first_key` on.
pub(crate) struct BatchRequest {
    pub(super) jobs: Jobs,
    pub(super) first_key: usize,
    pub(super) size: usize,
    reply: oneshot::Sender<(Batch, Option<usize>)>,
}

/// A stream that has been taken out of its event loop.
pub(super) struct Suspended {
    pub(super) job: Box<dyn Job>,
    pub(super) saved: SavedStream,
}

/// Suspended streams. They go on here when this is dropped, unless it is [released](Self::release).
pub(crate) struct Batch {
    streams: Vec<Suspended>,
    jobs: Jobs,
}

impl Batches {
    /// Each batch has `size` streams at most.
    pub(crate) fn new(jobs: Jobs, size: usize) -> Self {
        Self { jobs, size, thread: 0, next_key: 0 }
    }

    /// Suspends the next streams. Safe to cancel.
    pub(crate) async fn next(&mut self) -> Option<Batch> {
        while self.thread < self.jobs.inboxes.threads() {
            let (reply, answer) = oneshot::channel();
            let jobs = self.jobs.clone();
            let request = BatchRequest { jobs, first_key: self.next_key, size: self.size, reply };
            self.jobs.inboxes.command(self.thread, |commands| commands.suspend.push(request));
            let (batch, next_key) = answer.await.ok()?;
            self.thread += usize::from(next_key.is_none());
            self.next_key = next_key.unwrap_or(0);
            if !batch.streams.is_empty() {
                return Some(batch);
            }
        }
        None
    }
}

impl BatchRequest {
    /// `next_key` is where the next request should begin, unless the event loop has no more jobs.
    pub(super) fn answer(self, streams: Vec<Suspended>, next_key: Option<usize>) {
        let _ = self.reply.send((Batch { streams, jobs: self.jobs }, next_key));
    }
}

impl Batch {
    pub(crate) fn len(&self) -> u32 {
        self.streams.len() as u32
    }

    /// Each stream's state, and all their sockets in the same order.
    pub(crate) fn contents(&mut self) -> (Vec<SavedStream>, Vec<BorrowedFd<'_>>) {
        let saved = self.streams.iter().map(|stream| stream.saved.clone()).collect();
        let streams = self.streams.iter_mut().filter_map(|stream| stream.job.as_transferable());
        (saved, streams.flat_map(|stream| (*stream).sockets()).collect())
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
