//! Calls on their way from the application to a session's driver.
//!
//! tokio's channel holds room for 32 even while it is empty, and that of `futures` allocates for each.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::{Context, Waker};

use parking_lot::Mutex;

use super::call::Call;
use super::calls::append;
use crate::error::CallError;

/// What the application wants of the session.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Wish {
    #[default]
    Stay,
    /// To close once the calls that it has made have ended.
    Close,
    /// Nothing: it has dropped the session.
    Abandon,
}

#[derive(Default)]
struct Posted {
    calls: VecDeque<Call>,
    wish: Wish,
    /// Whether a call has been dropped since the driver last asked.
    any_dropped: bool,
    driver: Option<Waker>,
}

/// The application's end. The session's slots bound what it posts.
pub(super) struct Sender(Arc<Mutex<Posted>>);

/// The driver's end.
pub(super) struct Receiver(Arc<Mutex<Posted>>);

pub(super) fn mailbox() -> (Sender, Receiver) {
    let posted = Arc::<Mutex<Posted>>::default();
    (Sender(posted.clone()), Receiver(posted))
}

impl Sender {
    /// Hands `call` to the driver, or ends it with `refusal` if the session is closing.
    pub(super) fn post(&self, mut call: Call, refusal: impl FnOnce() -> CallError) {
        self.change(|posted| match posted.wish {
            Wish::Stay => append(&mut posted.calls, call),
            Wish::Close | Wish::Abandon => call.end(Err(refusal())),
        });
    }

    pub(super) fn note_dropped_call(&self) {
        self.change(|posted| posted.any_dropped = true);
    }

    pub(super) fn close(&self) {
        self.change(|posted| posted.wish = Wish::Close);
    }

    fn change(&self, change: impl FnOnce(&mut Posted)) {
        let mut posted = self.0.lock();
        change(&mut posted);
        let driver = posted.driver.take();
        drop(posted);
        driver.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.change(|posted| posted.wish = Wish::Abandon);
    }
}

impl Receiver {
    /// Passes the new calls to `take`, and has the task woken at the next change. Also returns whether any call has
    /// been dropped.
    pub(super) fn collect(
        &self,
        cx: &Context<'_>,
        take: impl FnOnce(&mut VecDeque<Call>),
    ) -> (Wish, bool) {
        let mut posted = self.0.lock();
        take(&mut posted.calls);
        // A driver is only ever polled by its own task.
        posted.driver.get_or_insert_with(|| cx.waker().clone());
        (posted.wish, mem::take(&mut posted.any_dropped))
    }

    /// Takes no more calls.
    pub(super) fn close(&self) {
        let wish = &mut self.0.lock().wish;
        if *wish == Wish::Stay {
            *wish = Wish::Close;
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let Posted { calls, wish, .. } = &mut *self.0.lock();
        *wish = Wish::Close;
        calls.drain(..).for_each(|mut call| call.end(Err(CallError::Closed)));
    }
}
