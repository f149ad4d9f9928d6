//! The streams that a successor is still to be sent after the commit.

use tokio::sync::watch;
use tokio::time::timeout;
use zklb_net::sys::SetAside;

use super::PREPARE_TIMEOUT;

/// A link's part. Dropping it says that no more are awaited.
pub(super) struct Arrivals {
    adopted: watch::Sender<usize>,
    /// The descriptors of those that have yet to come. New connections must not be admitted in their place.
    reserved: SetAside,
}

/// The part of whoever waits for them.
pub(in crate::agent) struct Arrived(watch::Receiver<usize>);

impl Arrivals {
    /// Begins with the streams that have been `adopted` at the commit.
    pub(super) fn new(adopted: usize, reserved: SetAside) -> (Self, Arrived) {
        let (adopted, arrived) = watch::channel(adopted);
        (Self { adopted, reserved }, Arrived(arrived))
    }

    pub(super) fn count(&mut self, streams: usize) {
        self.adopted.send_modify(|adopted| *adopted += streams);
        self.reserved.remove(2 * streams);
    }
}

impl Arrived {
    /// Waits until all have been adopted or the predecessor has stalled, and returns how many have.
    pub(in crate::agent) async fn all(mut self) -> usize {
        while let Ok(Ok(())) = timeout(PREPARE_TIMEOUT, self.0.changed()).await {}
        *self.0.borrow()
    }
}
