//! What a running server has been told to do: its live settings, any drain order, any stop, and its stage.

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
    /// When the application told the server to stop.
    pub(crate) stop: Option<Instant>,
    pub(crate) stage: Stage,
}

impl Directives {
    pub(crate) fn is_draining(&self) -> bool {
        self.stop.is_some() || self.drain.is_some()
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
            None if self.is_draining() => Urgency::Patient,
            None if allows_loss => Urgency::Prompt,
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
