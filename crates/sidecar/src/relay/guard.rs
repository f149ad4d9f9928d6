//! What a relay needs of the listener or forwarder that owns it.

use std::fmt::Display;
use std::io::ErrorKind;
use std::task::Waker;
use std::time::Instant;

use zklb_balance::StreamEvent;
use zklb_log::access::{Ending, Volume};
use zklb_net::KeepaliveTrigger;
use zklb_net::sys::ResetWatch;
use zklb_protocols::{Activity, Machine};

use crate::relay::saved::SavedStream;

/// Keeps a stream counted while it lasts, and tells its relay when it must end or move.
pub(crate) trait Guard: Send + 'static {
    /// Why the stream may not go on, if so. No more bytes pass then, and both peers are reset by the event loop's
    /// next review.
    fn cause_to_reset(&self) -> Option<Ending>;

    /// Has the relay woken whenever the stream is asked to leave, if it can be. This replaces any earlier waker.
    fn watch(&self, _: impl FnOnce() -> Waker) {}

    /// The stream's service, and the server or the program that it leads to.
    fn route(&self) -> (&str, &dyn Display);

    /// Counts bytes that have passed.
    fn count_bytes(&self, _: Volume) {}

    /// Whether the client has been told to leave.
    fn is_leaving(&self) -> bool {
        false
    }

    /// Why the server's socket should be probed at once. A change takes effect by the next review.
    fn keepalive_trigger(&self) -> KeepaliveTrigger {
        KeepaliveTrigger::None
    }

    /// Takes in what has happened on the stream.
    fn note(&mut self, _: StreamEvent, _: Instant) {}

    /// Takes in that the stream is over. It may have the connection to the server watched for a moment longer.
    fn before_close(&mut self, _: impl FnOnce() -> Option<ResetWatch>) {}

    /// Takes in that the connection to the server has failed. Returns whether that shows the server to be dead.
    fn failed(&mut self, _: ErrorKind) -> bool {
        false
    }

    /// Lends out the machine that the bytes must pass, if there is one. It has been told of any request to leave.
    fn with_machine<T>(
        &mut self,
        _: Instant,
        work: impl FnOnce(Option<&mut dyn Machine>) -> T,
    ) -> T {
        work(None)
    }

    /// How the stream has been used, if that is measured.
    fn activity(&self) -> Option<&Activity> {
        None
    }

    /// Why the stream cannot move, if it is a database's session and that is known.
    fn pin(&self) -> Option<String> {
        None
    }

    /// Whether another process could go on with the stream.
    fn can_be_saved(&self) -> bool {
        true
    }

    /// The guard's part of what another process needs in order to go on with the stream.
    fn save(&self) -> SavedStream {
        SavedStream::default()
    }
}
