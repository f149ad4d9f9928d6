//! Which address to listen on, and which to tell clients.

use std::convert::Infallible;
use std::future::pending;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use tokio::net::lookup_host;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use zklb_log::{info, warn};
use zklb_registry::{Address, ConnectString, Service};

use crate::builder::Builder;
use crate::state::State;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const LOOKUP_PAUSE: Duration = Duration::from_millis(500);
const ADDRESS_CHECK: Duration = Duration::from_secs(1);

pub(crate) async fn listening_ip(config: &Builder) -> IpAddr {
    let everywhere = Ipv4Addr::UNSPECIFIED.into();
    match (config.ip, &config.advertise, &config.service) {
        (Some(ip), ..) => ip,
        (_, Some((host, _)), _) if !host.is_loopback() => match host.ip() {
            Some(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            _ => everywhere,
        },
        (.., None) => Ipv4Addr::LOCALHOST.into(),
        (.., Some(service)) => route_to(service.ensemble(), true).await.unwrap_or_else(|| {
            warn!(
                "no route to ZooKeeper at {} yet; listening on every address",
                service.ensemble()
            );
            everywhere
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
    UdpSocket::bind((ip, 0)).is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}

/// The local end of the route to the ensemble. IPv4 is preferred, and so is a route that leaves
/// this machine.
async fn route_to(ensemble: &ConnectString, allow_ipv6: bool) -> Option<IpAddr> {
    let lookups =
        ensemble.nodes().iter().map(|node| timeout(LOOKUP_TIMEOUT, lookup_host(node.as_pair())));
    let targets = futures_util::future::join_all(lookups).await.into_iter().flatten().flatten();
    (targets.flatten().filter_map(local_end))
        .filter(|ip| allow_ipv6 || ip.is_ipv4())
        .min_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()))
}

/// Connecting a UDP socket makes the kernel choose a route, and sends nothing.
fn local_end(target: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = match target {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(target).ok()?;
    Some(socket.local_addr().ok()?.ip())
}
