//! The threads that relay, and how other threads reach them.

use std::io;
use std::mem;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::Wake;
use std::thread::{self, JoinHandle};

use futures_util::future::join_all;
use mio::{Poll, Waker};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::relay::batches::BatchRequest;
use crate::relay::event_loop::{EventLoop, Job, Owner, WAKER};
use crate::relay::history::LiveConnection;

/// What an event loop has been asked since it last looked. The limit on streams bounds the jobs.
#[derive(Default)]
pub(crate) struct Commands {
    pub(crate) jobs: Vec<(Owner, Box<dyn Job>)>,
    /// The keys of the jobs whose guards have news.
    pub(crate) woken: Vec<usize>,
    pub(crate) suspend: Vec<BatchRequest>,
    pub(crate) inspect: Vec<(Inspection, oneshot::Sender<Vec<LiveConnection>>)>,
    /// The owners whose jobs are all to be dropped.
    pub(crate) cut: Vec<Owner>,
    /// Set if every job is to be advanced soon, because some are to end or to move.
    pub(crate) review: bool,
    pub(crate) stop: bool,
}

/// What an operator wants of the open streams.
#[derive(Clone, Debug)]
pub enum Inspection {
    /// Lists them all.
    List,
    /// Resets the streams of one client.
    Close {
        /// The client's address and port.
        client: SocketAddr,
        /// The service whose streams are meant, or `None` for all services.
        service: Option<String>,
    },
}

impl Inspection {
    pub(crate) fn covers(&self, connection: &LiveConnection) -> bool {
        let Self::Close { client, service } = self else { return true };
        *client == connection.client && service.as_ref().is_none_or(|it| *it == connection.service)
    }
}

pub(crate) struct Inboxes {
    each: Vec<(Mutex<Commands>, Waker)>,
    cursor: AtomicUsize,
}

impl Inboxes {
    /// Has every job advanced soon, so that those whose guard no longer holds end.
    pub(crate) fn review(&self) {
        self.command_all(|commands| commands.review = true);
    }

    /// Returns the streams that it has covered.
    pub(crate) async fn inspect(&self, inspection: Inspection) -> Vec<LiveConnection> {
        let mut replies = Vec::new();
        self.command_all(|commands| {
            let (sender, reply) = oneshot::channel();
            commands.inspect.push((inspection.clone(), sender));
            replies.push(reply);
        });
        join_all(replies).await.into_iter().flatten().flatten().collect()
    }

    pub(crate) fn command_all(&self, mut change: impl FnMut(&mut Commands)) {
        (0..self.each.len()).for_each(|thread| self.command(thread, &mut change));
    }

    pub(crate) fn threads(&self) -> usize {
        self.each.len()
    }

    pub(crate) fn next(&self) -> usize {
        self.cursor.fetch_add(1, Ordering::Relaxed) % self.each.len()
    }

    pub(crate) fn command(&self, thread: usize, change: impl FnOnce(&mut Commands)) {
        let (commands, waker) = &self.each[thread];
        change(&mut commands.lock());
        let _ = waker.wake();
    }

    pub(crate) fn take(&self, thread: usize) -> Commands {
        mem::take(&mut self.each[thread].0.lock())
    }
}

/// As a task's waker it starts a review, so that whatever ends a stream needs no task to wait for that.
impl Wake for Inboxes {
    fn wake(self: Arc<Self>) {
        self.review();
    }
}

/// Has one job advanced. If another has its key by then, that is advanced to no effect.
pub(crate) struct JobWaker {
    pub(crate) inboxes: Weak<Inboxes>,
    pub(crate) thread: usize,
    pub(crate) key: usize,
}

impl Wake for JobWaker {
    fn wake(self: Arc<Self>) {
        if let Some(inboxes) = self.inboxes.upgrade() {
            inboxes.command(self.thread, |commands| commands.woken.push(self.key));
        }
    }
}

/// Dropping this ends the threads, and with them every job.
pub(crate) struct RelayThreads {
    pub(crate) inboxes: Arc<Inboxes>,
    handles: Vec<JoinHandle<()>>,
}

impl RelayThreads {
    pub(crate) fn count(&self) -> usize {
        self.handles.len()
    }

    /// Starts `count` event loops, whose jobs can spawn tasks on the caller's runtime.
    pub(crate) fn start(count: NonZeroUsize) -> io::Result<Arc<Self>> {
        let polls = (0..count.get()).map(|_| Poll::new()).collect::<io::Result<Vec<_>>>()?;
        let inbox = |poll: &Poll| Ok((Mutex::default(), Waker::new(poll.registry(), WAKER)?));
        let each = polls.iter().map(inbox).collect::<io::Result<_>>()?;
        let mut threads =
            Self { inboxes: Arc::new(Inboxes { each, cursor: 0.into() }), handles: Vec::new() };
        for (index, poll) in polls.into_iter().enumerate() {
            let event_loop = EventLoop::new(index, poll, threads.inboxes.clone());
            let runtime = Handle::current();
            let run = move || {
                let _within = runtime.enter();
                event_loop.run();
            };
            threads.handles.push(thread::Builder::new().name(format!("relay-{index}")).spawn(run)?);
        }
        Ok(threads.into())
    }
}

impl Drop for RelayThreads {
    fn drop(&mut self) {
        self.inboxes.command_all(|commands| commands.stop = true);
        self.handles.drain(..).for_each(|thread| drop(thread.join()));
        // Jobs that one event loop was passing to another hold the inboxes that hold them.
        (0..self.inboxes.each.len()).for_each(|thread| drop(self.inboxes.take(thread)));
    }
}

impl std::fmt::Debug for RelayThreads {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RelayThreads").field("threads", &self.handles.len()).finish_non_exhaustive()
    }
}
