//! Keeping a connection's follower in step with the task that asks connections to leave.

use std::sync::Once;
use std::time::Instant;

use zklb_log::warn;

use crate::{Activity, Follower, Phase, Urgency};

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

    /// Tells the follower of the `request` to leave, lends it to `work`, and reports its readiness to `activity`.
    ///
    /// `foreign_warning` is shared by all connections of a server or a listener, so that it warns only of the first one
    /// that speaks another protocol.
    pub fn drive<T>(
        &mut self,
        request: impl FnOnce() -> Option<Urgency>,
        activity: &Activity,
        foreign_warning: &Once,
        now: Instant,
        work: impl FnOnce(Option<&mut Follower>) -> T,
    ) -> T {
        let Some(follower) = self.0.as_deref_mut() else { return work(None) };
        follower.set_request(request(), now);
        let outcome = work(Some(follower));
        activity.readiness.store(follower.readiness());
        if follower.phase() == Phase::Foreign {
            let protocol = follower.protocol.stream_protocol();
            foreign_warning.call_once(|| {
                warn!("a stream does not speak {protocol}, or not in the clear; it and any like it are never moved");
            });
        }
        self.0.take_if(|follower| follower.is_retired());
        outcome
    }
}
