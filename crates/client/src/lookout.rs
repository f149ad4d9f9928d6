//! The task that keeps the roster current while no session is being placed.

use std::future::pending;
use std::sync::Weak;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use crate::placer::Placer;

const REMIND_EVERY: Duration = Duration::from_secs(1);

/// It reads counters and probes only while some session is not where it belongs, so that a client at
/// rest costs nobody anything.
pub(crate) async fn run(placer: Weak<Placer>) -> Option<()> {
    let (mut list, mut settings) =
        placer.upgrade().map(|placer| (placer.view.changes(), placer.view.setting_changes()))?;
    let mut ticks = interval(REMIND_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // A new weight is in the settings first, and in its server's record a moment later.
    let mut records_lag = false;
    loop {
        tokio::select! {
            () = changed(&mut list) => {}
            () = changed(&mut settings) => {
                records_lag = true;
                ticks.reset();
            }
            _ = ticks.tick() => {
                let placer = placer.upgrade()?;
                let reminder = placer.view.roster.lock().take_reminder();
                if std::mem::take(&mut records_lag) && placer.view.follows_keys() || reminder.is_some() {
                    placer.catch_up().await;
                    reminder.inspect(|reminder| reminder.cancel());
                }
            }
        }
        drop(placer.upgrade()?.view.current());
    }
}

async fn changed<T>(changes: &mut Option<watch::Receiver<T>>) {
    if let Some(changes) = changes
        && changes.changed().await.is_ok()
    {
        return;
    }
    pending().await
}
