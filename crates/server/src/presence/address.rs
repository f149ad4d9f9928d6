//! Which address to listen on, and which to tell clients.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;
use zklb_log::{info, warn};
use zklb_net::sys::{self, TcpListener, Traffic};
use zklb_net::{every_address, is_local, route_to};
use zklb_registry::{Address, ConnectString, Protocol, Service};

use crate::builder::Builder;
use crate::error::BindError;
use crate::state::State;

const LOOKUP_PAUSE: Duration = Duration::from_millis(500);
const ADDRESS_CHECK: Duration = Duration::from_secs(1);

/// Fails if the server must not listen on the given address.
pub(crate) type AddressCheck = Box<dyn Fn(SocketAddr) -> io::Result<()> + Send + Sync>;

/// Where a server with these settings listens. If that depends on a route to ZooKeeper that does not exist yet, this
/// sets `awaits_route` and returns a loopback address, which only reserves the port number.
pub(crate) async fn listening_address(config: &mut Builder, port: u16) -> SocketAddr {
    let ip = listening_ip(config).await;
    config.awaits_route = ip.is_none();
    SocketAddr::new(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), port)
}

async fn listening_ip(config: &Builder) -> Option<IpAddr> {
    match (config.ip, &config.advertise, &config.service) {
        (Some(ip), ..) => Some(ip),
        (_, Some((host, _)), _) if !host.is_loopback() => match host.ip() {
            Some(IpAddr::V4(_)) => Some(Ipv4Addr::UNSPECIFIED.into()),
            _ => Some(every_address()),
        },
        (.., None) => Some(Ipv4Addr::LOCALHOST.into()),
        (.., Some(service)) => route_to(service.ensemble().nodes(), true).await,
    }
}

/// Waits for a route to ZooKeeper, and listens at its local end. Returns `None` if that is the `reserved` address
/// itself.
pub(crate) async fn listen_once_routed(
    config: &Builder,
    reserved: SocketAddr,
    check: &AddressCheck,
) -> Option<(TcpListener, SocketAddr)> {
    let mut reported = String::new();
    loop {
        let problem =
            match listening_ip(config).await.map(|ip| SocketAddr::new(ip, reserved.port())) {
                Some(address) if address == reserved => return None,
                Some(address) => match check(address) {
                    Ok(()) => match listen(config, address).await {
                        Ok(listener) => return Some((listener, address)),
                        Err(error) => error.to_string(),
                    },
                    Err(objection) => objection.to_string(),
                },
                None => "there is no route to ZooKeeper yet, which tells where to listen".into(),
            };
        if problem != reported {
            warn!("accepting no connections: {problem}");
            reported = problem;
        }
        sleep(LOOKUP_PAUSE).await;
    }
}

/// Opens the server's port at `address`.
pub(crate) async fn listen(
    config: &Builder,
    address: SocketAddr,
) -> Result<TcpListener, BindError> {
    let traffic =
        if config.protocol == Protocol::Framed { Traffic::Frames } else { Traffic::Bytes };
    sys::listen(address, traffic).await.map_err(|cause| BindError::Listen { address, cause })
}

/// Keeps the address to advertise in `found`. That holds `None` while the machine has lost the address.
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

/// The address to advertise, which is never a wildcard. A server that listens on a wildcard advertises the local end of
/// its route to ZooKeeper, and waits for that route if it must.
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
        if let Some(ip) = route_to(ensemble.nodes(), local.is_ipv6()).await {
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
