//! A server's presence in ZooKeeper: its record and, for active/standby, its candidacy.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use zklb_election::{Election, Error, Leadership, Locks};
use zklb_registry::{Address, Protocol, Record, Registration, Service, State};

use crate::route;
use crate::server::Shared;
use crate::tally::Standing;
use crate::term::Term;

const CAMPAIGN_PAUSE: Duration = Duration::from_secs(1);

/// Keeps the server in ZooKeeper until it has `drained`, and then takes it out.
pub(crate) async fn keep(shared: &Shared, local_addr: SocketAddr, drained: &CancellationToken) {
    let Some(service) = &shared.settings.service else { return };
    let address = route::advertised(&shared.settings, service.ensemble(), local_addr);
    let Some(address) = shared.stopping.run_until_cancelled(address).await else { return };
    if address.host().is_loopback() {
        info!("advertising {address}, which other machines cannot reach");
    } else {
        info!("advertising {address}");
    }
    if shared.settings.ha {
        return take_turns(shared, service, address, drained).await;
    }
    let registration = register(shared, service, address);
    drained.cancelled().await;
    registration.withdraw().await;
}

async fn take_turns(
    shared: &Shared,
    service: &Service,
    address: Address,
    drained: &CancellationToken,
) {
    let locks = Locks::open(service.zookeeper().clone());
    while let Some(leadership) =
        shared.stopping.run_until_cancelled(win(&locks, service, &address)).await
    {
        info!("leading, in term {}", leadership.term());
        let term = Term::new(leadership);
        *shared.term.lock() = Some(term.clone());
        let registration = register(shared, service, address.clone());

        if drained.run_until_cancelled(term.leadership.lost()).await.is_some() {
            warn!("lost the leadership; closing every session");
        }
        *shared.term.lock() = None;
        term.ended.cancel();
        registration.withdraw().await;
    }
    locks.close().await;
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

fn register(shared: &Shared, service: &Service, address: Address) -> Registration {
    let zone = shared.settings.zone.clone();
    let describe = move |&Standing { count, cap, draining }: &Standing| {
        let mut record = Record::new(address.clone(), Protocol::Framed);
        record.connections = count.connections;
        record.revision = count.revision;
        record.weight = count.weight;
        record.max_connections = Some(cap);
        record.zone = zone.clone();
        record.state = if draining { State::Draining } else { State::Up };
        record
    };
    Registration::start(service, shared.tally.subscribe(), describe)
}
