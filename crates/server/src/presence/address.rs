//! Which address to listen on, and which to tell clients.

use std::convert::Infallible;
use std::future::pending;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use zklb_log::{info, warn};
use zklb_registry::{Address, ConnectString, Service};
use zklb_zk::net::{every_address, is_local, route_to};

use crate::builder::Builder;
use crate::state::State;

const LOOKUP_PAUSE: Duration = Duration::from_millis(500);
const ADDRESS_CHECK: Duration = Duration::from_secs(1);

pub(crate) async fn listening_ip(config: &Builder) -> IpAddr {
    match (config.ip, &config.advertise, &config.service) {
        (Some(ip), ..) => ip,
        (_, Some((host, _)), _) if !host.is_loopback() => match host.ip() {
            Some(IpAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
            _ => every_address(),
        },
        (.., None) => Ipv4Addr::LOCALHOST.into(),
        (.., Some(service)) => route_to(service.ensemble(), true).await.unwrap_or_else(|| {
            warn!(
                "no route to ZooKeeper at {} yet; listening on every address",
                service.ensemble()
            );
            every_address()
        }),
    }
}

/// Keeps the address to advertise in `found`, or none while the machine has lost it.
pub(super) async fn follow(
    state: &State,
    service: &Service,
    local_addr: SocketAddr,
    found: &watch::Sender<Option<Address>>,
) -> Infallible {
    loop {
        let address = advertised(&state.config, service.ensemble(), local_addr).await;
        if address.host().is_loopback() {
            info!("advertising {address}, which other machines cannot reach");
        } else {
            info!("advertising {address}");
        }
        found.send_replace(Some(address.clone()));
        lost(&state.config, &address).await;
        warn!("{} is no longer an address of this machine", address.host());
        found.send_replace(None);
    }
}

/// The address to advertise, which is never a wildcard. In place of one it waits, if it must, for a route to the ensemble.
async fn advertised(config: &Builder, ensemble: &ConnectString, local: SocketAddr) -> Address {
    if let Some((host, port)) = &config.advertise {
        return Address::new(host.clone(), port.unwrap_or(local.port()));
    }
    if !local.ip().is_unspecified() {
        while is_gone(local.ip()) {
            sleep(ADDRESS_CHECK).await;
        }
        return local.into();
    }
    let mut reported = false;
    loop {
        if let Some(ip) = route_to(ensemble, local.is_ipv6()).await {
            return Address::new(ip.into(), local.port());
        }
        if !std::mem::replace(&mut reported, true) {
            warn!(
                "waiting for a route to ZooKeeper at {ensemble}, to learn which address to advertise"
            );
        }
        sleep(LOOKUP_PAUSE).await;
    }
}

/// Waits until `address` no longer belongs to this machine, as when a container is taken off its
/// network. An address that the user chose to advertise may never have belonged to it.
async fn lost(config: &Builder, address: &Address) {
    let (None, Some(ip)) = (&config.advertise, address.host().ip()) else {
        return pending().await;
    };
    while !is_gone(ip) {
        sleep(ADDRESS_CHECK).await;
    }
}

fn is_gone(ip: IpAddr) -> bool {
    is_local(ip).is_ok_and(|is_local| !is_local)
}
