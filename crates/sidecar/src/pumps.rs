//! The threads that relay, and how other threads reach them.

use std::io;
use std::mem;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use mio::{Poll, Waker};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::pump::{Job, Pump, WAKER};

/// What a pump has been asked since it last looked. The limit on streams bounds the jobs.
#[derive(Default)]
pub(crate) struct Orders {
    pub(crate) jobs: Vec<Box<dyn Job>>,
    /// To advance every job soon, because some are to end.
    pub(crate) review: bool,
    pub(crate) stop: bool,
}

pub(crate) struct Inboxes {
    each: Vec<(Mutex<Orders>, Waker)>,
    turn: AtomicUsize,
}

impl Inboxes {
    pub(crate) fn start(&self, job: impl Job + 'static) {
        self.order(self.next(), |orders| orders.jobs.push(Box::new(job)));
    }

    pub(crate) fn review(&self) {
        (0..self.each.len()).for_each(|pump| self.order(pump, |orders| orders.review = true));
    }

    pub(crate) fn next(&self) -> usize {
        self.turn.fetch_add(1, Ordering::Relaxed) % self.each.len()
    }

    pub(crate) fn order(&self, pump: usize, change: impl FnOnce(&mut Orders)) {
        let (orders, waker) = &self.each[pump];
        change(&mut orders.lock());
        let _ = waker.wake();
    }

    pub(crate) fn take(&self, pump: usize) -> Orders {
        mem::take(&mut self.each[pump].0.lock())
    }
}

/// Dropping this ends the threads, and with them every job.
pub(crate) struct Pumps {
    pub(crate) inboxes: Arc<Inboxes>,
    threads: Vec<JoinHandle<()>>,
}

impl Pumps {
    /// Jobs can spawn tasks on the caller's runtime.
    pub(crate) fn start(threads: NonZeroUsize) -> io::Result<Self> {
        let polls = (0..threads.get()).map(|_| Poll::new()).collect::<io::Result<Vec<_>>>()?;
        let inbox = |poll: &Poll| Ok((Mutex::default(), Waker::new(poll.registry(), WAKER)?));
        let each = polls.iter().map(inbox).collect::<io::Result<_>>()?;
        let mut pumps =
            Self { inboxes: Arc::new(Inboxes { each, turn: 0.into() }), threads: Vec::new() };
        for (index, poll) in polls.into_iter().enumerate() {
            let (pump, runtime) =
                (Pump::new(index, poll, pumps.inboxes.clone()), Handle::current());
            let run = move || {
                let _within = runtime.enter();
                pump.run();
            };
            pumps.threads.push(thread::Builder::new().name(format!("relay-{index}")).spawn(run)?);
        }
        Ok(pumps)
    }
}

impl Drop for Pumps {
    fn drop(&mut self) {
        (0..self.threads.len())
            .for_each(|pump| self.inboxes.order(pump, |orders| orders.stop = true));
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        // Jobs that one pump was passing to another hold the inboxes that hold them.
        (0..self.inboxes.each.len()).for_each(|pump| drop(self.inboxes.take(pump)));
    }
}

impl std::fmt::Debug for Pumps {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pumps").field("threads", &self.threads.len()).finish_non_exhaustive()
    }
}
