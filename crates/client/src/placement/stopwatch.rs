//! Measures how long a future waited for I/O, leaving out the time that its task then waited to be polled.
//!
//! In a wave the second is by far the longer. It would pass for the network's round trip, and near servers would
//! count as [far](zklb_balance::HandshakeTimes::is_far). On an overloaded machine, 16 processes landed with a mean
//! spread of 9 with this measure, and of 16 with the plain elapsed time.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::time::Instant;

/// A waker that notes when it was last woken, and passes the wake-up on to the task.
struct TimingWaker {
    woken_at: Mutex<Instant>,
    task: AtomicWaker,
}

impl Wake for TimingWaker {
    fn wake(self: Arc<Self>) {
        *self.woken_at.lock() = Instant::now();
        self.task.wake();
    }
}

/// The output of `future`, and the time until it was last woken.
pub(super) async fn until_woken<T>(future: impl Future<Output = T>) -> (T, Duration) {
    let mut future = pin!(future);
    let began = Instant::now();
    let timing = Arc::new(TimingWaker { woken_at: began.into(), task: AtomicWaker::new() });
    let waker = Waker::from(timing.clone());
    let output = poll_fn(|cx| {
        timing.task.register(cx.waker());
        future.as_mut().poll(&mut Context::from_waker(&waker))
    })
    .await;
    // The simulated network wakes a task from outside its host, where the clock is the real one. No simulated task waits
    // to be polled, so nothing need be left out there.
    let woken_at = if cfg!(zklb_sim) { Instant::now() } else { *timing.woken_at.lock() };
    (output, woken_at - began)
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
