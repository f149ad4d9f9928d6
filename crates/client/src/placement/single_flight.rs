//! While no server is believed to have room, one search asks them all, and the others wait for its report.
//! Otherwise each of a thousand sessions would dial each of a thousand servers.

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::ConnectError;

type Report = Option<ConnectError>;

#[derive(Default)]
pub(super) struct SingleFlight(Mutex<Option<watch::Receiver<Report>>>);

/// The search that goes ahead. Unless it has failed, the others make a round when this is dropped.
pub(super) struct Leader(watch::Sender<Report>);

impl SingleFlight {
    /// Makes the caller the leader. If there is one already, this ends when that does, and with its error.
    pub(super) async fn lead_or_follow(&self) -> Result<Option<Leader>, ConnectError> {
        let mut report = match &mut *self.0.lock() {
            Some(report) if report.has_changed().is_ok() => report.clone(),
            vacant => {
                let (leader, report) = watch::channel(None);
                *vacant = Some(report);
                return Ok(Some(Leader(leader)));
            }
        };
        let failure = report.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        failure.map_or(Ok(None), Err)
    }
}

impl Leader {
    pub(super) fn fail(self, error: &ConnectError) {
        self.0.send_replace(Some(error.clone()));
    }
}
