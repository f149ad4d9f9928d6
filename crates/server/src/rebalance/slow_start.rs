//! Raising a new server's share by degrees.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::state::counter::ConnectionCounter;

/// Raises the part of the weight that counts to the whole, over what a server of this `age` has left of `time`.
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
