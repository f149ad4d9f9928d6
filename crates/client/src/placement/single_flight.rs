//! Single flight: while no server is believed to have room, one search asks them all and the others wait for its
//! outcome. Otherwise each of a thousand sessions would dial each of a thousand servers.

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::ConnectError;

type Outcome = Option<ConnectError>;

#[derive(Default)]
pub(super) struct SingleFlight(Mutex<Option<watch::Receiver<Outcome>>>);

/// Held by the search that goes ahead. If it is dropped without [failing](Self::fail), each follower makes a round
/// of its own.
pub(super) struct Leader(watch::Sender<Outcome>);

impl SingleFlight {
    /// Makes the caller the leader, if there is none. Otherwise this waits for the leader, and returns its error or
    /// `None`.
    pub(super) async fn lead_or_follow(&self) -> Result<Option<Leader>, ConnectError> {
        let mut outcome = match &mut *self.0.lock() {
            Some(outcome) if outcome.has_changed().is_ok() => outcome.clone(),
            vacant => {
                let (leader, outcome) = watch::channel(None);
                *vacant = Some(outcome);
                return Ok(Some(Leader(leader)));
            }
        };
        let failure = outcome.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        failure.map_or(Ok(None), Err)
    }
}

impl Leader {
    pub(super) fn fail(self, error: &ConnectError) {
        self.0.send_replace(Some(error.clone()));
    }
}
