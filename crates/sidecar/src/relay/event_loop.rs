//! One thread's event loop, and the jobs that it runs.
//!
//! Relaying is nearly all system calls, and an event loop of its own costs less CPU than tokio tasks do.

use std::mem;
use std::ops::ControlFlow;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::{Events, Poll, Registry, Token};
use slab::Slab;
use zklb_log::access::Ending;
use zklb_protocols::Peer;

use crate::relay::batches::{BatchRequest, Suspended};
use crate::relay::history::LiveConnection;
use crate::relay::saved::SavedStream;
use crate::relay::threads::{Commands, Inboxes, Inspection, JobWaker};

pub(crate) const WAKER: Token = Token(usize::MAX);
/// Alarms and reviews come this late at most. A review advances every job, so that each sees the news of its guard.
const TICK: Duration = Duration::from_millis(20);
const BUFFER: usize = 64 * 1024;

/// Something with one or two sockets, which never blocks.
pub(crate) trait Job: Send {
    /// Takes in an event of the socket that leads to `peer`. A job with one socket registers it as the client's.
    fn note(&mut self, peer: Peer, event: &Event);

    /// Does what can be done. This follows its start, its events and its alarm, and may come at any time.
    fn advance(&mut self, cx: &mut Context<'_>) -> Next;

    /// What an operator is shown, if it is an open stream.
    fn describe(&self) -> Option<LiveConnection> {
        None
    }

    /// Tells the job why it is about to be dropped, for the access log.
    fn set_ending(&mut self, _: Ending) {}

    /// The job itself, if it is a stream that another process can go on with.
    fn as_transferable(&mut self) -> Option<&mut dyn Transferable> {
        None
    }
}

/// A stream whose whole state is two sockets and a [`SavedStream`].
pub(crate) trait Transferable {
    /// Stops watching its sockets, and saves the rest. It can still be started again, on any event loop.
    fn suspend(&mut self, registry: &Registry) -> SavedStream;

    fn sockets(&self) -> [BorrowedFd<'_>; 2];

    /// Takes in that another process has the stream now, so that its peers notice nothing when it is dropped.
    fn release(&mut self);
}

/// Tells apart the jobs of sidecars that share their threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner(pub(crate) u32);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    /// The job waits for an event, but not past this time.
    Wait(Option<Instant>),
    /// The job has more to do, once the others have had their turns.
    Again,
    Done,
}

/// What a job can use while it runs.
pub(crate) struct Context<'a> {
    pub(crate) now: Instant,
    pub(crate) buffer: &'a mut [u8],
    pub(crate) registry: &'a Registry,
    key: usize,
    owner: Owner,
    event_loop: usize,
    inboxes: &'a Arc<Inboxes>,
    started: &'a mut Vec<Box<dyn Job>>,
}

impl Context<'_> {
    /// The token under which the job registers its socket that leads to `peer`.
    pub(crate) fn token(&self, peer: Peer) -> Token {
        Token(2 * self.key + peer as usize)
    }

    /// A waker that has the running job advanced, until that leaves the event loop.
    pub(crate) fn waker(&self) -> Waker {
        let inboxes = Arc::downgrade(self.inboxes);
        Arc::new(JobWaker { inboxes, thread: self.event_loop, key: self.key }).into()
    }

    /// A waker that has every job advanced soon.
    pub(crate) fn reviewer(&self) -> Waker {
        self.inboxes.clone().into()
    }

    /// Starts a job on the event loop whose turn it is.
    pub(crate) fn start(&mut self, job: Box<dyn Job>) {
        match self.inboxes.next() {
            event_loop if event_loop == self.event_loop => self.started.push(job),
            other => self.inboxes.command(other, |commands| commands.jobs.push((self.owner, job))),
        }
    }
}

struct Slot {
    job: Box<dyn Job>,
    owner: Owner,
    alarm: Option<Instant>,
    is_due: bool,
}

pub(crate) struct EventLoop {
    index: usize,
    poll: Poll,
    inboxes: Arc<Inboxes>,
    slots: Slab<Slot>,
    due: Vec<usize>,
    /// The slots that have an alarm, and some that had one.
    alarmed: Vec<usize>,
    is_review_due: bool,
    next_tick: Instant,
}

impl EventLoop {
    pub(crate) fn new(index: usize, poll: Poll, inboxes: Arc<Inboxes>) -> Self {
        Self {
            index,
            poll,
            inboxes,
            slots: Slab::new(),
            due: Vec::new(),
            alarmed: Vec::new(),
            is_review_due: false,
            next_tick: Instant::now(),
        }
    }

    /// Runs until it is told to stop, and then drops its jobs.
    pub(crate) fn run(mut self) {
        let mut events = Events::with_capacity(1024);
        let mut buffer = vec![0; BUFFER];
        let mut batch = Vec::new();
        let mut started = Vec::new();
        while self.wait(&mut events).is_continue() {
            let now = Instant::now();
            self.tick(now);
            mem::swap(&mut batch, &mut self.due);
            for key in batch.drain(..) {
                let owner = self.slots[key].owner;
                self.advance(key, now, &mut buffer, &mut started);
                // Their first turn comes at once, since they have no socket to wait on yet.
                while let Some(job) = started.pop() {
                    let key = self.slots.insert(Slot { job, owner, alarm: None, is_due: false });
                    self.advance(key, now, &mut buffer, &mut started);
                }
            }
        }
    }

    /// Every event is noted before any job runs, so none can reach the next job in its slot.
    fn wait(&mut self, events: &mut Events) -> ControlFlow<()> {
        let ticks = self.is_review_due || !self.alarmed.is_empty();
        let limit = if self.due.is_empty() { ticks.then_some(TICK) } else { Some(Duration::ZERO) };
        // Only a signal makes this fail, which leaves no events.
        let _ = self.poll.poll(events, limit);
        let mut has_commands = false;
        for event in &*events {
            if event.token() == WAKER {
                has_commands = true;
            } else if let Some(slot) = self.slots.get_mut(event.token().0 / 2) {
                slot.job.note(Peer::BOTH[event.token().0 % 2], event);
                make_due(slot, event.token().0 / 2, &mut self.due);
            }
        }
        if has_commands {
            self.carry_out(self.inboxes.take(self.index))
        } else {
            ControlFlow::Continue(())
        }
    }

    fn carry_out(
        &mut self,
        Commands { jobs, woken, suspend, inspect, cut, review, stop }: Commands,
    ) -> ControlFlow<()> {
        for (owner, job) in jobs {
            self.due.push(self.slots.insert(Slot { job, owner, alarm: None, is_due: true }));
        }
        for key in woken {
            self.slots.get_mut(key).into_iter().for_each(|slot| make_due(slot, key, &mut self.due));
        }
        suspend.into_iter().for_each(|request| self.suspend(request));
        for (inspection, reply) in inspect {
            let _ = reply.send(self.inspect(&inspection));
        }
        if !cut.is_empty() {
            self.slots.retain(|_, slot| !cut.contains(&slot.owner));
        }
        self.due.retain(|key| self.slots.contains(*key));
        self.is_review_due |= review;
        if stop { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn suspend(&mut self, request: BatchRequest) {
        let mut streams = Vec::new();
        let mut keys = request.first_key..self.slots.capacity();
        while streams.len() < request.size
            && let Some(key) = keys.next()
        {
            let slot = self.slots.get_mut(key).filter(|slot| slot.owner == request.jobs.owner);
            if let Some(stream) = slot.and_then(|slot| slot.job.as_transferable()) {
                let saved = stream.suspend(self.poll.registry());
                streams.push(Suspended { job: self.slots.remove(key).job, saved });
            }
        }
        request.answer(streams, keys.next());
    }

    fn inspect(&mut self, inspection: &Inspection) -> Vec<LiveConnection> {
        let mut found = Vec::new();
        self.slots.retain(|_, Slot { job, .. }| {
            let Some(connection) = job.describe().filter(|it| inspection.covers(it)) else {
                return true;
            };
            found.push(connection);
            let closes = matches!(inspection, Inspection::Close { .. });
            if closes {
                job.set_ending(Ending::OperatorClosed);
            }
            !closes
        });
        found
    }

    fn tick(&mut self, now: Instant) {
        if now < self.next_tick {
            return;
        }
        self.next_tick = now + TICK;
        if mem::take(&mut self.is_review_due) {
            self.slots.iter_mut().for_each(|(key, slot)| make_due(slot, key, &mut self.due));
        }
        // A slot that has passed to another job is listed twice.
        self.alarmed.sort_unstable();
        self.alarmed.dedup();
        self.alarmed.retain(|&key| {
            let Some(slot) = self.slots.get_mut(key) else { return false };
            if slot.alarm.take_if(|alarm| *alarm <= now).is_some() {
                make_due(slot, key, &mut self.due);
            }
            slot.alarm.is_some()
        });
    }

    fn advance(
        &mut self,
        key: usize,
        now: Instant,
        buffer: &mut [u8],
        started: &mut Vec<Box<dyn Job>>,
    ) {
        let slot = &mut self.slots[key];
        let registry = self.poll.registry();
        let mut cx = Context {
            now,
            buffer,
            registry,
            key,
            owner: slot.owner,
            event_loop: self.index,
            inboxes: &self.inboxes,
            started,
        };
        slot.is_due = false;
        // A custom policy that panics must cost one stream, not the thread's.
        match catch_unwind(AssertUnwindSafe(|| slot.job.advance(&mut cx))).unwrap_or(Next::Done) {
            Next::Wait(alarm) => {
                if mem::replace(&mut slot.alarm, alarm).is_none() && alarm.is_some() {
                    self.alarmed.push(key);
                }
            }
            Next::Again => make_due(slot, key, &mut self.due),
            Next::Done => drop(self.slots.remove(key)),
        }
    }
}

fn make_due(slot: &mut Slot, key: usize, due: &mut Vec<usize>) {
    if !mem::replace(&mut slot.is_due, true) {
        due.push(key);
    }
}

#[cfg(test)]
mod tests;
