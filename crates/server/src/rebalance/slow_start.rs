//! Slow start: raising a new server's effective weight gradually.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::state::counter::ConnectionCounter;

/// Raises the effective weight to 100% by the time that the server is `time` old. It is `age` old at the call.
pub(crate) async fn run(counter: &ConnectionCounter, time: Duration, age: Duration) {
    let began = Instant::now();
    loop {
        let percent = zklb_balance::ramp(age.saturating_add(began.elapsed()), time);
        counter.set_ramp(percent);
        if percent == 100 {
            return;
        }
        sleep(time / 90).await;
    }
}
