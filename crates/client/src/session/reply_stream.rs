//! A streamed reply on its way from a session's driver to the application.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, mem};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use zklb_wire::PART_OVERHEAD;

use super::Session;
use crate::error::CallError;

/// The server sends while less than this is unread. Each half that has been read is credited again.
pub(crate) const WINDOW: u32 = 1 << 20;

#[derive(Default)]
struct Shared {
    parts: VecDeque<Bytes>,
    end: Option<Result<(), CallError>>,
    /// What the server has sent and has not been given credit for.
    outstanding: usize,
    /// How much of that the application has read.
    read: usize,
    /// Set once the application has dropped the stream, or has been given its end.
    is_over: bool,
    reader: Option<Waker>,
    driver: Option<Waker>,
}

fn wake(task: &mut Option<Waker>) {
    task.take().into_iter().for_each(Waker::wake);
}

fn cost(part: &Bytes) -> usize {
    part.len() + PART_OVERHEAD
}

/// Turns a part into what the application gets.
pub(super) type Parse<T> = fn(Bytes) -> Result<T, CallError>;

pub(super) fn channel<T>(session: Session, parse: Parse<T>) -> (Sink, ReplyStream<T>) {
    let shared = Arc::<Mutex<Shared>>::default();
    (Sink(shared.clone()), ReplyStream { shared, parse, _session: session })
}

/// The parts of a streamed reply, in order. It ends without an error only if it is whole.
///
/// The server waits while 1 MiB is unread, and the session's other calls go on. To drop this is to cancel the stream.
/// It lasts through the session's moves, on the server where it began. If that server is lost, it fails with
/// [`CallError::Interrupted`].
#[must_use = "a stream that is dropped is cancelled"]
pub struct ReplyStream<T = Bytes> {
    shared: Arc<Mutex<Shared>>,
    parse: Parse<T>,
    _session: Session,
}

impl<T> ReplyStream<T> {
    /// The next part, or `None` at the end of a whole reply. After an error it gives that error again. Safe to cancel.
    pub async fn recv(&mut self) -> Result<Option<T>, CallError> {
        match self.next().await {
            Some(part) => part.map(Some),
            None => self.shared.lock().end.clone().unwrap_or(Ok(())).map(|()| None),
        }
    }
}

impl<T> Stream for ReplyStream<T> {
    type Item = Result<T, CallError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let part = ready!(self.shared.lock().poll_part(cx));
        Poll::Ready(part.map(|part| part.and_then(self.parse)))
    }
}

impl Shared {
    fn poll_part(&mut self, cx: &Context<'_>) -> Poll<Option<Result<Bytes, CallError>>> {
        if let Some(part) = self.parts.pop_front() {
            self.read += cost(&part);
            if self.read >= WINDOW as usize / 2 {
                wake(&mut self.driver);
            }
            Poll::Ready(Some(Ok(part)))
        } else if let Some(end) = &self.end {
            let is_first = !mem::replace(&mut self.is_over, true);
            Poll::Ready(end.clone().err().filter(|_| is_first).map(Err))
        } else {
            self.reader = Some(cx.waker().clone());
            Poll::Pending
        }
    }
}

impl<T> Drop for ReplyStream<T> {
    fn drop(&mut self) {
        let shared = &mut *self.shared.lock();
        shared.is_over = true;
        wake(&mut shared.driver);
    }
}

impl<T> fmt::Debug for ReplyStream<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplyStream").finish_non_exhaustive()
    }
}

/// The driver's end. Dropping it before the end fails the stream.
pub(crate) struct Sink(Arc<Mutex<Shared>>);

impl Sink {
    /// Returns false if the server had no credit for it.
    pub(crate) fn part(&self, payload: Bytes) -> bool {
        let shared = &mut *self.0.lock();
        let had_credit = shared.outstanding < WINDOW as usize;
        shared.outstanding += cost(&payload);
        shared.parts.push_back(payload);
        wake(&mut shared.reader);
        had_credit
    }

    /// Any later end is ignored.
    pub(crate) fn end(&self, outcome: Result<(), CallError>) {
        let shared = &mut *self.0.lock();
        shared.end.get_or_insert(outcome);
        wake(&mut shared.reader);
    }

    /// The credit that is due, which is mostly 0, or `None` if the stream has been dropped. The task is woken when that
    /// changes.
    pub(crate) fn poll_credit(&self, cx: &Context<'_>) -> Option<u32> {
        let shared = &mut *self.0.lock();
        shared.driver.get_or_insert_with(|| cx.waker().clone());
        let due = if shared.read >= WINDOW as usize / 2 { mem::take(&mut shared.read) } else { 0 };
        shared.outstanding -= due;
        (!shared.is_over).then(|| due.try_into().unwrap_or(u32::MAX))
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.end(Err(CallError::Interrupted));
    }
}
