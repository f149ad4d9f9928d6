//! Slow start: raising the effective weight of a server gradually, each time that it comes up.

use std::time::Duration;

use tokio::time::sleep;

use crate::state::counter::ConnectionCounter;

const SHORTEST_STEP: Duration = Duration::from_millis(10);

/// Keeps the effective weight rising, so that it is whole after `length` in service, of which `age` has passed.
pub(crate) async fn run(counter: &ConnectionCounter, length: Duration, age: Duration) {
    counter.begin_slow_start(length, age);
    while !length.is_zero() {
        sleep((length / 90).max(SHORTEST_STEP)).await;
        counter.update_ramp();
    }
}
