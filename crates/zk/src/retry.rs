//! Which failures pass by themselves, and how long to wait between tries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use zookeeper_client::Error;

/// Whether `error` only says that the connection or the session broke. The call may have taken
/// effect. A reset or silence arrives as `Custom`, not as `ConnectionLoss`.
pub fn is_transient(error: &Error) -> bool {
    use Error::{ClientClosed, ConnectionLoss, Custom, SessionExpired, SessionMoved, Throttled};
    matches!(
        error,
        ConnectionLoss | Custom(_) | SessionExpired | SessionMoved | ClientClosed | Throttled
    )
}

/// The pauses between tries, one per call: 25 ms, doubling to 1 s, each stretched at random by up
/// to as much again.
pub fn pauses() -> impl FnMut() -> Duration + Send {
    const LONGEST: Duration = Duration::from_secs(1);
    let mut pauses = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(25))
        .with_max_delay(LONGEST)
        .with_jitter()
        .without_max_times()
        .build();
    move || pauses.next().unwrap_or(LONGEST)
}
