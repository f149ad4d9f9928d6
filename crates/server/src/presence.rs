//! A server's presence in ZooKeeper: its record and, for active/standby, its candidacy.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use zklb_election::{Election, Error, Leadership, Locks};
use zklb_registry::{Address, Protocol, Record, Registration, Registry, Service, State};

use crate::route;
use crate::server::Shared;
use crate::tally::Standing;
use crate::term::Term;

const CAMPAIGN_PAUSE: Duration = Duration::from_secs(1);

/// Keeps the server in ZooKeeper until it has `drained`, and then takes it out.
pub(crate) async fn keep(shared: &Shared, local_addr: SocketAddr, drained: &CancellationToken) {
    let Some(registry) = &shared.registry else { return };
    let service = registry.service();
    let locks = shared.settings.ha.then(|| Locks::open(service.zookeeper().clone()));
    let candidacy = async {
        match &locks {
            Some(locks) => take_turns(shared, service, locks).await,
            None => pending().await,
        }
    };
    let duties = async {
        tokio::join!(advertise(shared, service, local_addr), register(shared, registry), candidacy)
    };
    drained.run_until_cancelled(duties).await;

    // The record goes first, so that a successor's is never listed beside it.
    registry.close().await;
    *shared.term.lock() = None;
    if let Some(locks) = locks {
        locks.close().await;
    }
}

async fn advertise(shared: &Shared, service: &Service, local_addr: SocketAddr) -> Infallible {
    loop {
        let address = route::advertised(&shared.settings, service.ensemble(), local_addr).await;
        if address.host().is_loopback() {
            info!("advertising {address}, which other machines cannot reach");
        } else {
            info!("advertising {address}");
        }
        shared.tally.advertise(Some(address.clone()));
        route::lost(&shared.settings, &address).await;
        warn!("{} is no longer an address of this machine", address.host());
        shared.tally.advertise(None);
    }
}

async fn register(shared: &Shared, registry: &Registry) -> Infallible {
    let zone = shared.settings.zone.clone();
    let describe = move |standing: &Standing| {
        let address = standing.address.clone().filter(|_| !standing.standby)?;
        let mut record = Record::new(address, Protocol::Framed);
        record.connections = standing.count.connections;
        record.revision = standing.count.revision;
        record.weight = standing.count.weight;
        record.max_connections = Some(standing.cap);
        record.zone = zone.clone();
        record.state = if standing.draining { State::Draining } else { State::Up };
        Some(record)
    };
    let registration = Registration::start(registry, shared.tally.subscribe(), describe);
    registration.written().await;
    shared.registered.store(true, Ordering::Relaxed);
    pending().await
}

/// Leads whenever it is elected, until the server is stopping.
async fn take_turns(shared: &Shared, service: &Service, locks: &Locks) {
    let stand = async || {
        let mut standing = shared.tally.subscribe();
        let address = standing.wait_for(|now| now.address.is_some()).await.ok()?.address.clone()?;
        Some(win(locks, service, &address).await)
    };
    while let Some(Some(leadership)) = shared.stopping.run_until_cancelled(stand()).await {
        info!("leading, in term {}", leadership.term());
        let term = Term::new(leadership);
        *shared.term.lock() = Some(term.clone());
        shared.tally.stand_by(false);

        term.leadership.lost().await;
        warn!("lost the leadership; closing every session");
        *shared.term.lock() = None;
        shared.tally.stand_by(true);
        term.ended.cancel();
    }
}

async fn win(locks: &Locks, service: &Service, address: &Address) -> Leadership {
    info!("standing by until elected at {}", service.election_path());
    let campaign = async || {
        Election::new(locks, &service.election_path())?.campaign(address.to_string()).await
    };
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
