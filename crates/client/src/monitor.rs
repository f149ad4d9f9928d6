//! A client's metrics and readiness.

#[cfg(feature = "metrics")]
mod exposition;

use std::sync::Arc;

use crate::error::ConnectError;
use crate::placement::Placer;

/// The metrics and the readiness of a [`Client`](crate::Client) or a [`Connector`](crate::Connector).
#[derive(Clone)]
pub struct Monitor(Arc<Placer>);

impl Monitor {
    pub(crate) fn new(placer: Arc<Placer>) -> Self {
        #[cfg(feature = "metrics")]
        placer.metrics().enable(placer.discovery().service());
        Self(placer)
    }

    /// Succeeds if the client holds a session, or else if it knows of servers and its last attempt to connect did not
    /// fail. A ZooKeeper outage does not change the answer.
    pub fn ready(&self) -> Result<(), ConnectError> {
        let servers = self.0.discovery().sessions_by_server();
        match self.0.last_error() {
            _ if servers.iter().any(|(_, held)| *held > 0) => Ok(()),
            Some(last_error) => Err(last_error),
            None if servers.is_empty() => Err(self.0.discovery().why_empty()),
            None => Ok(()),
        }
    }
}

impl std::fmt::Debug for Monitor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
