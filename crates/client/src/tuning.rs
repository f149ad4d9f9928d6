//! All of a client's settings that a live one can overrule.

use std::num::NonZeroU32;
use std::time::Duration;

use zklb_balance::{Allowance, BreakerMode, BreakerRules, Rules};
use zklb_registry::Settings;

#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    pub(crate) heartbeat: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) rules: Rules,
    pub(crate) breaker: BreakerMode,
    pub(crate) timeout: Option<Duration>,
    pub(crate) retries: u32,
    pub(crate) allowance: Allowance,
    pub(crate) max_in_flight: Option<NonZeroU32>,
    pub(crate) max_queued: u32,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            heartbeat: Duration::from_secs(2),
            connect_timeout: Duration::from_secs(10),
            rules: Rules::default(),
            breaker: BreakerMode::Auto,
            timeout: None,
            retries: 2,
            allowance: Allowance::default(),
            max_in_flight: None,
            max_queued: 0,
        }
    }
}

impl Tuning {
    pub(crate) fn overruled_by(&self, live: &Settings) -> Self {
        let Rules { policy, hash_bound, breaker } = &self.rules;
        let rules = Rules {
            policy: live.policy.as_ref().unwrap_or(policy).clone(),
            hash_bound: live.hash_bound.unwrap_or(*hash_bound),
            breaker: BreakerRules {
                threshold: live.breaker_threshold.unwrap_or(breaker.threshold),
                calls: live.breaker_calls.map_or(breaker.calls, u32::from),
                window: live.breaker_window.unwrap_or(breaker.window),
                dials: live.breaker_dials.map_or(breaker.dials, u32::from),
                pause: live.breaker_pause.unwrap_or(breaker.pause),
            },
        };
        Self {
            heartbeat: live.heartbeat.unwrap_or(self.heartbeat),
            connect_timeout: live.connect_timeout.unwrap_or(self.connect_timeout),
            rules,
            breaker: live.breaker.unwrap_or(self.breaker),
            timeout: live.timeout.unwrap_or(self.timeout),
            retries: live.retries.unwrap_or(self.retries),
            allowance: Allowance {
                share: live.retry_budget.unwrap_or(self.allowance.share),
                floor: live.retry_floor.unwrap_or(self.allowance.floor),
            },
            max_in_flight: live.max_in_flight.unwrap_or(self.max_in_flight),
            max_queued: live.max_queued.unwrap_or(self.max_queued),
        }
    }
}
