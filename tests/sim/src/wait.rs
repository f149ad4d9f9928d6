//! Waiting for a condition, in simulated time.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

const DEADLINE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(20);

pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

pub async fn eventually(what: &str, condition: impl FnMut() -> bool) {
    eventually_eq(what, true, condition).await;
}

pub async fn eventually_eq<T: Debug + PartialEq<E>, E: Debug>(
    what: &str,
    expected: E,
    mut value: impl FnMut() -> T,
) {
    let deadline = Instant::now() + DEADLINE;
    loop {
        let actual = value();
        if actual == expected {
            return;
        }
        assert!(Instant::now() < deadline, "{what}: still {actual:?}, expected {expected:?}");
        sleep(POLL).await;
    }
}
