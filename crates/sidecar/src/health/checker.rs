//! Checking a program again and again, and telling its server the outcomes.

use std::convert::Infallible;
use std::future::pending;
use std::mem;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};
use zklb_log::{always, warn};
use zklb_net::KeepaliveTrigger;
use zklb_net::sys::unix_time;
use zklb_registry::{Address, Outage, Replication};
use zklb_server::extension::{Health, ServerHandle, Stage};

use super::database::Surroundings;
use super::error::ProbeError;
use super::probe::Prober;
use super::tracker::HealthTracker;
use super::{Check, OnDown};

/// What the checks have found so far. This is part of the hand-over format.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct HealthHistory {
    /// Set while the program is down.
    outage: Option<Outage>,
    /// How often it has lately gone down again.
    flaps: Option<u32>,
    /// Whether it has ever answered a check that it may ignore.
    has_answered: bool,
    /// What a database's latest check that passed has found.
    #[serde(skip_serializing_if = "Option::is_none")]
    replication: Option<Replication>,
}

/// A program's check, with a history that its clones share.
#[derive(Clone, Debug, Default)]
pub(crate) struct Checker {
    pub(crate) check: Check,
    pub(crate) history: Arc<Mutex<HealthHistory>>,
}

impl Checker {
    /// Checks the program until a successor has taken the `server`'s place. After each check, `report` is told whether
    /// there is a reason to probe the open connections with keepalives.
    pub(crate) async fn run(
        &self,
        prober: &Prober,
        server: &ServerHandle,
        report: impl Fn(KeepaliveTrigger),
    ) -> Infallible {
        let report_work = self
            .check
            .work_metric
            .as_ref()
            .map(|it| it.keep_reporting(prober, &self.check, server.work_reporter()));
        tokio::select! {
            Some(never) = OptionFuture::from(report_work.map(Box::pin)) => never,
            never = self.keep_checking(prober, server, report) => never,
            () = server.stage_reached(Stage::Retired) => pending().await,
        }
    }

    async fn keep_checking(
        &self,
        prober: &Prober,
        server: &ServerHandle,
        report: impl Fn(KeepaliveTrigger),
    ) -> Infallible {
        let program = &prober.program;
        let mut series = Series::resume(&self.check, self.history.lock().clone());
        let mut has_warned = false;
        let mut surroundings = prober.database().and(server.registry()).map(Surroundings::new);
        series.replication.take_if(|_| surroundings.is_none());
        server.set_replication(series.replication.clone());
        server.set_health(series.health());
        loop {
            let requested = server.requested_check();
            if let Some(surroundings) = &mut surroundings {
                surroundings.before_check(series.current_replication()).await;
            }
            match prober.probe(&self.check).await {
                Err(error) if error.is_inconclusive() => {
                    if !mem::replace(&mut has_warned, true) {
                        warn!(
                            "this machine cannot check {program}, so its health stays as it was: {error}"
                        );
                    }
                }
                outcome => {
                    has_warned = false;
                    let outcome = outcome.map(|report| {
                        if let Some((report, surroundings)) = report.zip(surroundings.as_mut()) {
                            let found = surroundings.replication(
                                report,
                                &self.check.database,
                                series.current_replication(),
                            );
                            log_role(program, series.replication.as_ref(), &found);
                            server.set_replication(Some(series.replication.insert(found).clone()));
                        }
                    });
                    let outcome = series.judge(outcome, prober.may_be_ignored(&self.check));
                    let is_planned = server.status().is_draining
                        || surroundings.as_ref().is_some_and(Surroundings::is_hurried);
                    if series.record(&outcome, is_planned) {
                        log_verdict(program, &outcome, &series);
                    }
                    *self.history.lock() = series.history();
                    server.set_health(series.health());
                    server.confirm_check(requested.filter(|_| series.has_passed()));
                    report(match &outcome {
                        Err(ProbeError::Connect(error)) if !series.tracker.is_up() => {
                            KeepaliveTrigger::after(error)
                        }
                        _ => KeepaliveTrigger::None,
                    });
                }
            }
            tokio::select! {
                _ = timeout(self.check.interval, server.check_requested(requested)) => {}
                Some(()) = OptionFuture::from(surroundings.as_mut().map(Surroundings::hurry)) => {}
            }
        }
    }
}

/// It has no rate limit, which all the programs of an agent would share.
fn log_verdict(program: &Address, outcome: &Result<(), ProbeError>, series: &Series) {
    match outcome {
        Ok(()) => always!(INFO, "{program} is up"),
        Err(cause) => always!(
            WARN,
            "{program} is down, and withdrawn until it {}: {cause}",
            series.tracker.recovery_condition()
        ),
    }
}

fn log_role(program: &Address, before: Option<&Replication>, now: &Replication) {
    let role = now.position.role;
    match now.is_lagging {
        _ if before
            .is_some_and(|it| (it.position.role, it.is_lagging) == (role, now.is_lagging)) => {}
        true => always!(
            WARN,
            "{program} is a replica that lags, and gets no reads until it has caught up"
        ),
        false => always!(INFO, "{program} is a {role}"),
    }
}

/// The checks of one program so far.
struct Series {
    tracker: HealthTracker,
    on_down: OnDown,
    /// The failures since the program was last up and passing. They may be too few to have brought it down.
    failures: Option<Outage>,
    has_answered: bool,
    replication: Option<Replication>,
}

impl Series {
    fn resume(check: &Check, history: HealthHistory) -> Self {
        let HealthHistory { outage, flaps, has_answered, replication } = history;
        let mut tracker = HealthTracker::new(check.failures, check.passes);
        tracker.flaps = flaps;
        if outage.is_some() {
            tracker.resume_outage(Instant::now().into());
        }
        Self { tracker, on_down: check.on_down, failures: outage, has_answered, replication }
    }

    /// What is known of a database, unless it has been down since. It may then have come back in any state.
    fn current_replication(&self) -> Option<&Replication> {
        self.replication.as_ref().filter(|_| self.outage().is_none())
    }

    /// Passes a check that a program `may_ignore` and has not answered, unless it has answered one before.
    fn judge(
        &mut self,
        outcome: Result<(), ProbeError>,
        may_ignore: bool,
    ) -> Result<(), ProbeError> {
        self.has_answered |= may_ignore && matches!(outcome, Ok(()) | Err(ProbeError::Wrong(_)));
        match outcome {
            Err(ProbeError::Silent(_) | ProbeError::HungUp) if may_ignore && !self.has_answered => {
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// Returns whether the `outcome` has changed the verdict. An outage that `is_planned` does not count as flapping.
    fn record(&mut self, outcome: &Result<(), ProbeError>, is_planned: bool) -> bool {
        if is_planned {
            self.tracker.forgive();
        }
        let has_changed = self.tracker.record(outcome.is_ok(), Instant::now().into());
        match outcome {
            Ok(()) if self.tracker.is_up() => self.failures = None,
            Ok(()) => {}
            Err(error) => {
                let since = unix_time().as_millis() as u64;
                let failures = self.failures.get_or_insert(Outage { since, ..Outage::default() });
                failures.cause = error.summary();
                failures.announced = matches!(error, ProbeError::NotServing);
            }
        }
        has_changed
    }

    /// Whether the program is up, and has passed its latest check.
    fn has_passed(&self) -> bool {
        self.tracker.is_up() && self.failures.is_none()
    }

    fn outage(&self) -> Option<Outage> {
        let close = self.on_down == OnDown::Close;
        self.failures.clone().filter(|_| !self.tracker.is_up()).map(|it| Outage { close, ..it })
    }

    fn health(&self) -> Health {
        match self.outage() {
            Some(outage) => Health::Down(outage),
            None if self.tracker.is_up() => Health::Up,
            None => Health::Unknown,
        }
    }

    fn history(&self) -> HealthHistory {
        HealthHistory {
            outage: self.outage(),
            flaps: self.tracker.flaps,
            has_answered: self.has_answered,
            replication: self.replication.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_websocket_server_need_not_answer_plain_http_unless_it_has_done_so_before() {
        let silent = || Err(ProbeError::Silent(Duration::from_secs(1)));
        let mut series = Series::resume(&Check::default(), HealthHistory::default());
        assert!(series.judge(silent(), false).is_err());
        assert!(series.judge(silent(), true).is_ok());
        assert!(series.judge(Err(ProbeError::HungUp), true).is_ok());
        assert!(series.judge(Ok(()), true).is_ok());
        let mut successor = Series::resume(&Check::default(), series.history());
        assert!(successor.judge(silent(), true).is_err());
    }
}
