//! What a running server has been told to do: its live settings, any drain order, any stop, and its stage. An outage
//! of its program is among them, since that also makes clients leave.

use tokio::time::Instant;
use zklb_protocols::Urgency;
use zklb_registry::DrainOrder;
use zklb_registry::settings::ServerSettings;

use crate::stage::Stage;

/// A server that is stopping offers at least this many moves a second.
const STOPPING_RATE: f64 = 1000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Directives {
    pub(crate) settings: ServerSettings,
    pub(crate) drain: Option<DrainOrder>,
    /// Set once the application has told the server to stop, if it must first wait for a balancer to notice.
    pub(crate) is_stop_announced: bool,
    /// When the stop began.
    pub(crate) stop: Option<Instant>,
    pub(crate) stage: Stage,
    pub(crate) outage: Option<OutageKind>,
}

/// How a program has gone down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutageKind {
    /// It fails its check, which may pass in a moment. No client is made to lose anything for that.
    Failure,
    /// It has asked its clients to go elsewhere, which they do as in a drain.
    Announced,
}

impl Directives {
    pub(super) fn new(settings: ServerSettings, stage: Stage) -> Self {
        Self { settings, drain: None, is_stop_announced: false, stop: None, stage, outage: None }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.stop.is_some() || self.is_stop_announced || self.drain.is_some()
    }

    /// Whether the server is going out of service by somebody's choice, so that it could serve a little longer.
    pub(super) fn is_withdrawing(&self) -> bool {
        self.is_draining() || self.outage == Some(OutageKind::Announced)
    }

    /// When a stopping server says goodbye to its streams, whatever is under way on them. That leaves a tenth of the
    /// drain timeout for the goodbyes to arrive.
    pub(crate) fn last_goodbyes_at(&self) -> Option<Instant> {
        self.stop.map(|began| began + Urgency::immediate_after(self.settings.drain_timeout))
    }

    /// What a move may cost a client now. Only a drain lets it cost anything, unless the user `allows_loss`.
    pub(crate) fn urgency(&self, allows_loss: bool) -> Urgency {
        match self.last_goodbyes_at() {
            Some(at) if at <= Instant::now() => Urgency::Immediate,
            Some(_) => Urgency::Prompt,
            None if self.is_withdrawing() => Urgency::Patient,
            None if allows_loss && self.outage.is_none() => Urgency::Prompt,
            None => Urgency::Lossless,
        }
    }

    /// The most offers a second that a draining server with `sessions` makes. A stopping server makes them all within a
    /// quarter of its drain timeout.
    pub(crate) fn rate(&self, sessions: u32) -> f64 {
        let ordered =
            self.drain.and_then(|order| order.rate).unwrap_or(self.settings.rebalance_rate);
        let in_time = 4.0 * f64::from(sessions) / self.settings.drain_timeout.as_secs_f64();
        if self.stop.is_some() { ordered.max(in_time).max(STOPPING_RATE) } else { ordered }
    }
}
