//! The effective settings: the builder's, overruled by the live ones.

use std::sync::Arc;

use zklb_balance::{BreakerRules, BudgetRules, Rules};
use zklb_registry::settings::ClientSettings;

use crate::bulkhead::Bulkhead;

pub(crate) struct EffectiveSettings {
    pub(crate) values: ClientSettings,
    pub(crate) bulkhead: Option<Arc<Bulkhead>>,
}

impl EffectiveSettings {
    /// Keeps the `old` bulkhead if its size is right. The requests in one of another size finish there, and do
    /// not count in the new one.
    pub(super) fn new(values: ClientSettings, old: Option<Arc<Bulkhead>>) -> Self {
        let of_size =
            |size| old.filter(|old| old.size == size).unwrap_or_else(|| Bulkhead::new(size).into());
        let bulkhead = values.max_in_flight.map(|limit| of_size((limit, values.max_queued)));
        Self { values, bulkhead }
    }

    pub(crate) fn budget_rules(&self) -> BudgetRules {
        BudgetRules { share: self.values.retry_budget, floor: self.values.retry_floor }
    }

    pub(super) fn rules(&self) -> Rules {
        let values = &self.values;
        let breaker = BreakerRules {
            threshold: values.breaker_threshold,
            calls: values.breaker_calls.get(),
            window: values.breaker_window,
            dials: values.breaker_dials.get(),
            pause: values.breaker_pause,
        };
        Rules { policy: values.policy.clone(), hash_bound: values.hash_bound, breaker }
    }
}
