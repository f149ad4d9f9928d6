//! The task that keeps the roster current while no session is being placed.

use std::mem;
use std::sync::Weak;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval};

use super::dialer::Dialer;

/// How often the sessions that are waiting to move decide again.
const REMIND_EVERY: Duration = Duration::from_secs(1);

/// Applies changes of the list and the settings as they come. It reads counts and sends probes only while some
/// session waits to move, so an idle client sends nothing, unless it has [spares](super::spares).
pub(super) async fn run(dialer: Weak<Dialer>) -> Option<()> {
    let (mut list, mut settings) = dialer.upgrade().map(|dialer| {
        let source = dialer.discovery.source();
        (source.list_changes(), source.setting_changes())
    })?;
    let mut ticks = interval(REMIND_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // A new weight is in the settings first, and in its server's record a moment later.
    let mut records_lag = false;
    loop {
        tokio::select! {
            () = list.next() => {}
            () = settings.next() => {
                records_lag = true;
                ticks.reset();
            }
            _ = ticks.tick() => {
                let dialer = dialer.upgrade()?;
                let reminder = dialer.discovery.roster.lock().take_reminder();
                // Under plain hashing, a change of weight remaps keys, and no server makes an offer for that.
                let weights_matter = || dialer.discovery.roster.lock().rules().keys_agree();
                if mem::take(&mut records_lag) && weights_matter() {
                    dialer.discovery.source().reread();
                }
                if let Some(reminder) = reminder {
                    dialer.catch_up().await;
                    reminder.cancel();
                }
            }
        }
        let dialer = dialer.upgrade()?;
        drop(dialer.discovery.current());
        dialer.review_spares();
    }
}
