//! How long a future waited for the world, as opposed to waiting for its task to be polled again.
//!
//! In a wave the second is by far the longer, and would pass for the network's round trip.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::time::Instant;

struct Alarm {
    rang_at: Mutex<Instant>,
    task: AtomicWaker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        *self.rang_at.lock() = Instant::now();
        self.task.wake();
    }
}

/// The output of `future`, and the time until it was last woken.
pub(super) async fn until_woken<T>(future: impl Future<Output = T>) -> (T, Duration) {
    let mut future = pin!(future);
    let began = Instant::now();
    let alarm = Arc::new(Alarm { rang_at: began.into(), task: AtomicWaker::new() });
    let waker = Waker::from(alarm.clone());
    let output = poll_fn(|cx| {
        alarm.task.register(cx.waker());
        future.as_mut().poll(&mut Context::from_waker(&waker))
    })
    .await;
    (output, *alarm.rang_at.lock() - began)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_that_is_polled_late_does_not_lengthen_the_wait() {
        let mut wait = pin!(until_woken(sleep(Duration::from_secs(1))));
        assert!((&mut wait).now_or_never().is_none());
        sleep(Duration::from_secs(60)).await;
        assert_eq!(wait.await.1, Duration::from_secs(1));
    }
}
