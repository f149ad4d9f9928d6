//! Waiting for a condition. The deadline is only there to catch hangs, so it is far longer than any expected wait.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(20);

/// Waits for `future`.
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Waits until `condition` holds.
pub async fn eventually(what: &str, condition: impl AsyncFnMut() -> bool) {
    eventually_eq(what, true, condition).await;
}

/// Waits until `value` gives `expected`.
pub async fn eventually_eq<T: Debug + PartialEq<E>, E: Debug>(
    what: &str,
    expected: E,
    mut value: impl AsyncFnMut() -> T,
) {
    let deadline = Instant::now() + DEADLINE;
    loop {
        let actual = in_time(what, value()).await;
        if actual == expected {
            return;
        }
        assert!(Instant::now() < deadline, "{what}: still {actual:?}, expected {expected:?}");
        sleep(POLL).await;
    }
}
