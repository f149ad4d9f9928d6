//! How a background task takes failure: it says so once, pauses, and tries again.

use tokio::time::sleep;
use zklb_log::warn;
use zklb_zk::zookeeper_client::Error;
use zklb_zk::{ZooKeeper, is_transient};

use crate::registry::Registry;

pub(crate) struct Backoff {
    /// What the task cannot do, such as "read /services/work".
    job: String,
    zk: ZooKeeper,
    pause: zklb_net::Backoff,
    reported: Option<Error>,
}

impl Backoff {
    pub(crate) fn new(registry: &Registry, job: String) -> Self {
        Self {
            job,
            zk: registry.zookeeper().clone(),
            pause: zklb_net::Backoff::default(),
            reported: None,
        }
    }

    /// Waits longer each time. A broken connection is for the session to report.
    pub(crate) async fn wait_after(&mut self, error: Error) {
        if !is_transient(&error) && self.reported.as_ref() != Some(&error) {
            warn!("cannot {}: {}; still trying", self.job, self.zk.explain(&error));
            self.reported = Some(error);
        }
        sleep(self.pause.next_pause()).await;
    }

    /// The task has succeeded.
    pub(crate) fn clear(&mut self) {
        self.pause.reset();
        self.reported = None;
    }
}
