//! An active/standby server's part in its service's leader election.

use std::time::Duration;

use tokio::time::sleep;
use zklb_election::{Election, Error, Leadership, Locks};
use zklb_log::{info, warn};
use zklb_registry::{Address, Registry};

use crate::state::State;
use crate::state::status::Status;
use crate::state::term::Term;

const CAMPAIGN_PAUSE: Duration = Duration::from_secs(1);

/// Runs for election whenever the server is up, and leads when it is elected, until the server stops.
pub(super) async fn run(state: &State, registry: &Registry, locks: &Locks) {
    let path = &registry.election_path();
    let goes_down = async || drop(state.counter.subscribe().wait_for(|now| now.is_down()).await);
    let stand = async || loop {
        let mut status = state.counter.subscribe();
        let is_eligible = |now: &Status| now.address.is_some() && !now.is_down();
        let address = status.wait_for(is_eligible).await.ok()?.address.clone()?;
        tokio::select! {
            leadership = win(locks, path, &address) => return Some(leadership),
            () = goes_down() => {}
        }
    };
    while let Some(Some(leadership)) = state.stopping.run_until_cancelled(stand()).await {
        info!("leading, in term {}", leadership.term());
        let term = Term::new(leadership);
        *state.term.lock() = Some(term.clone());
        state.counter.set_standby(false);

        tokio::select! {
            _ = term.leadership.lost() => warn!("lost the leadership; closing every session"),
            () = goes_down() => warn!("resigning while the program is down; closing every stream"),
        }
        *state.term.lock() = None;
        state.counter.set_standby(true);
        term.ended.cancel();
    }
}

async fn win(locks: &Locks, path: &str, address: &Address) -> Leadership {
    info!("standing by until elected at {path}");
    let campaign = async || Election::new(locks, path)?.campaign(address.to_string()).await;
    let mut reported = None::<Error>;
    loop {
        match campaign().await {
            Ok(leadership) => return leadership,
            Err(error) if reported.as_ref() != Some(&error) => {
                warn!("cannot stand for election: {}; still trying", reported.insert(error));
            }
            Err(_) => {}
        }
        sleep(CAMPAIGN_PAUSE).await;
    }
}
