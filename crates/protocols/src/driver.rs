//! Keeping a connection's follower in step with the task that asks connections to leave.

use std::sync::Once;
use std::time::Instant;

use tracing::Span;
use zklb_log::warn;

use crate::{Activity, Follower, Phase, StreamProtocol, Urgency};

/// Holds a connection's [`Follower`] for as long as that has anything to do. The default one holds none.
#[derive(Debug, Default)]
pub struct Driver(Option<Box<Follower>>);

impl From<Option<Follower>> for Driver {
    fn from(follower: Option<Follower>) -> Self {
        Self(follower.map(Box::new))
    }
}

impl Driver {
    /// The follower, unless the connection has none or it has retired.
    pub fn follower(&self) -> Option<&Follower> {
        self.0.as_deref()
    }

    /// Whether another process could go on with the connection.
    pub fn can_be_saved(&self) -> bool {
        self.follower().is_none_or(Follower::can_be_saved)
    }

    /// Tells the follower of the `request` to leave, lends it to `work`, and reports its readiness and its
    /// requests to `activity`.
    pub fn drive<T>(
        &mut self,
        request: impl FnOnce() -> Option<Urgency>,
        activity: &Activity,
        foreign_warning: &ForeignWarning,
        now: Instant,
        work: impl FnOnce(Option<&mut Follower>) -> T,
    ) -> T {
        let Some(follower) = self.0.as_deref_mut() else { return work(None) };
        follower.set_request(request(), now);
        let outcome = work(Some(follower));
        activity.set_readiness(follower.readiness());
        activity.count_requests(follower.take_requests(), now);
        if follower.phase() == Phase::Foreign {
            foreign_warning.give(follower.protocol.stream_protocol());
        }
        self.0.take_if(|follower| follower.is_retired());
        outcome
    }
}

/// Warns of the first connection of a server or a listener that speaks another protocol.
#[derive(Debug)]
pub struct ForeignWarning {
    once: Once,
    /// The span in which it was made, since a relay's threads serve many owners and are in none of their spans.
    owner: Span,
}

impl Default for ForeignWarning {
    fn default() -> Self {
        Self { once: Once::new(), owner: Span::current() }
    }
}

impl ForeignWarning {
    fn give(&self, protocol: StreamProtocol) {
        self.once.call_once(|| {
            let _span = self.owner.enter();
            warn!("a stream does not speak {protocol}, or not in the clear; it and any like it are never moved");
        });
    }
}
