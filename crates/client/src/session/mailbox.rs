//! Calls on their way from the application to a session's driver.
//!
//! It is not a channel, because tokio's holds room for 32 items even while it is empty, and that of `futures` allocates
//! for each item.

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
pub(super) enum Intent {
    #[default]
    KeepOpen,
    /// Close the session once the calls that have been made have ended.
    Close,
    /// Close the session at once, because the application has dropped it.
    Abandon,
}

#[derive(Default)]
struct Posted {
    calls: VecDeque<Call>,
    intent: Intent,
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
        self.change(|posted| match posted.intent {
            Intent::KeepOpen => append(&mut posted.calls, call),
            Intent::Close | Intent::Abandon => call.end(Err(refusal())),
        });
    }

    pub(super) fn note_dropped_call(&self) {
        self.change(|posted| posted.any_dropped = true);
    }

    pub(super) fn close(&self) {
        self.change(|posted| posted.intent = Intent::Close);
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
        self.change(|posted| posted.intent = Intent::Abandon);
    }
}

impl Receiver {
    /// Passes the new calls to `take`, and has the task woken at the next change. Also returns whether any call has
    /// been dropped.
    pub(super) fn collect(
        &self,
        cx: &Context<'_>,
        take: impl FnOnce(&mut VecDeque<Call>),
    ) -> (Intent, bool) {
        let mut posted = self.0.lock();
        take(&mut posted.calls);
        // A driver is only ever polled by its own task.
        posted.driver.get_or_insert_with(|| cx.waker().clone());
        (posted.intent, mem::take(&mut posted.any_dropped))
    }

    /// Takes no more calls.
    pub(super) fn close(&self) {
        let intent = &mut self.0.lock().intent;
        if *intent == Intent::KeepOpen {
            *intent = Intent::Close;
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let Posted { calls, intent, .. } = &mut *self.0.lock();
        *intent = Intent::Close;
        calls.drain(..).for_each(|mut call| call.end(Err(CallError::Closed)));
    }
}
