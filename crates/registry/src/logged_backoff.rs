//! The pauses of a background task that retries for ever, with one warning for each new cause of failure.

use tokio::time::sleep;
use zklb_log::warn;
use zklb_net::Backoff;
use zklb_zk::{Error, ZooKeeper};

use crate::registry::Registry;

/// A [`Backoff`] that also logs why the task fails.
pub(crate) struct LoggedBackoff {
    /// What the task is trying to do, such as "read /services/work".
    job: String,
    zk: ZooKeeper,
    backoff: Backoff,
    reported: Option<Error>,
}

impl LoggedBackoff {
    pub(crate) fn new(registry: &Registry, job: String) -> Self {
        Self { job, zk: registry.zookeeper().clone(), backoff: Backoff::default(), reported: None }
    }

    /// Logs `error` if it is new, and pauses. A lost connection is not logged here, because the session logs it.
    pub(crate) async fn wait_after(&mut self, error: Error) {
        if !error.is_transient() && self.reported.as_ref() != Some(&error) {
            warn!("cannot {}: {}; still trying", self.job, self.zk.explain(&error));
            self.reported = Some(error);
        }
        sleep(self.backoff.next_pause()).await;
    }

    /// Starts over after a success.
    pub(crate) fn reset(&mut self) {
        self.backoff.reset();
        self.reported = None;
    }
}
