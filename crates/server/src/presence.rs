//! A server's presence in ZooKeeper: its record, its orders and, for active/standby, its candidacy.

use std::convert::Infallible;
use std::future::pending;
use std::mem;
use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use zklb_election::{Election, Error, Leadership, Locks};
use zklb_log::{info, warn};
use zklb_registry::{Address, Drain, Record, Registration, Registry, Service, State, Store};

use crate::route;
use crate::shared::Shared;
use crate::tally::Standing;
use crate::term::Term;

const CAMPAIGN_PAUSE: Duration = Duration::from_secs(1);
/// An order that cannot be withdrawn in this time is left for a later one to clear away.
const WITHDRAW_WITHIN: Duration = Duration::from_millis(500);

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
    let (registration, address) = (register(shared, registry), watch::Sender::new(None));
    let Ok(drain) = Drain::of(registry, registration.id()) else { return };
    let duties = async {
        tokio::join!(
            find_address(shared, service, local_addr, &address),
            follow_settings(shared, registry, address.subscribe()),
            follow_drain(shared, &registration, &drain),
            candidacy,
        )
    };
    drained.run_until_cancelled(duties).await;

    drop(registration);
    if shared.orders().borrow().drain.is_some() {
        let _ = timeout(WITHDRAW_WITHIN, drain.withdraw()).await;
    }
    // The record goes first, so that a successor's is never listed beside it.
    registry.close().await;
    *shared.term.lock() = None;
    if let Some(locks) = locks {
        locks.close().await;
    }
}

async fn find_address(
    shared: &Shared,
    service: &Service,
    local_addr: SocketAddr,
    found: &watch::Sender<Option<Address>>,
) -> Infallible {
    loop {
        let address = route::advertised(&shared.settings, service.ensemble(), local_addr).await;
        if address.host().is_loopback() {
            info!("advertising {address}, which other machines cannot reach");
        } else {
            info!("advertising {address}");
        }
        found.send_replace(Some(address.clone()));
        route::lost(&shared.settings, &address).await;
        warn!("{} is no longer an address of this machine", address.host());
        found.send_replace(None);
    }
}

/// An address is advertised only once its settings apply, so no record shows a cap that is overruled.
async fn follow_settings(
    shared: &Shared,
    registry: &Registry,
    mut addresses: watch::Receiver<Option<Address>>,
) -> Infallible {
    let mut settings = Store::new(registry).follow();
    settings.settled().await;
    loop {
        let address = addresses.borrow_and_update().clone();
        if let Some(address) = &address {
            let tuning = shared.settings.tuning.overruled_by(settings.get().for_server(address));
            shared.steer(|orders| orders.tuning = tuning);
        }
        shared.tally.advertise(address);
        tokio::select! {
            _ = settings.next() => {}
            _ = addresses.changed() => {}
        }
    }
}

async fn follow_drain(shared: &Shared, registration: &Registration, drain: &Drain) -> Infallible {
    // Until then nobody knows the id.
    registration.written().await;
    shared.registered.store(true, Ordering::Relaxed);
    if shared.settings.ha {
        // It would shut out every client, and still keep the standbys waiting.
        return pending().await;
    }
    let mut live = drain.follow();
    loop {
        let order = live.next().await;
        shared.steer(|orders| match (mem::replace(&mut orders.drain, order), order) {
            (None, Some(_)) => info!("draining, as ordered"),
            (Some(_), None) => info!("the order to drain is withdrawn"),
            _ => {}
        });
    }
}

fn register(shared: &Shared, registry: &Registry) -> Registration {
    let (zone, protocol) = (shared.settings.zone.clone(), shared.settings.protocol);
    let tls = shared.settings.tls.is_some();
    let describe = move |standing: &Standing| {
        let address =
            standing.address.clone().filter(|_| !standing.standby && !standing.is_down())?;
        let mut record = Record::new(address, protocol);
        record.connections = standing.count.connections;
        record.revision = standing.count.revision;
        record.weight = standing.count.weight;
        record.ramp = standing.count.ramp;
        record.max_connections = Some(standing.cap).filter(|cap| *cap < u32::MAX);
        record.zone = zone.clone();
        record.tls = tls;
        record.state = if standing.draining { State::Draining } else { State::Up };
        Some(record)
    };
    Registration::start(registry, shared.tally.subscribe(), describe)
}

/// Leads whenever it is elected and not down, until the server is stopping.
async fn take_turns(shared: &Shared, service: &Service, locks: &Locks) {
    let goes_down = async || drop(shared.tally.subscribe().wait_for(|now| now.is_down()).await);
    let stand = async || loop {
        let (mut standing, is_fit) =
            (shared.tally.subscribe(), |now: &Standing| now.address.is_some() && !now.is_down());
        let address = standing.wait_for(is_fit).await.ok()?.address.clone()?;
        tokio::select! {
            leadership = win(locks, service, &address) => return Some(leadership),
            () = goes_down() => {}
        }
    };
    while let Some(Some(leadership)) = shared.stopping.run_until_cancelled(stand()).await {
        info!("leading, in term {}", leadership.term());
        let term = Term::new(leadership);
        *shared.term.lock() = Some(term.clone());
        shared.tally.stand_by(false);

        tokio::select! {
            _ = term.leadership.lost() => warn!("lost the leadership; closing every session"),
            () = goes_down() => warn!("resigning while the program is down; closing every stream"),
        }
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
