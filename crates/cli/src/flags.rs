//! The flags that several commands share, and readers for values with units.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use zklb_lock::Config;
pub(crate) use zklb_registry::value::{pace, percentage, positive, time, time_in};
use zklb_registry::{ConnectString, Host, NodePath, Service};

/// A value that can be "off". Under its own name, clap would take an `Option` for an optional flag.
pub(crate) type OrOff<T> = Option<T>;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "ZooKeeper", about = None, long_about = None)]
pub(crate) struct ZooKeeperFlags {
    /// The ensemble: host:port,host:port with an optional /chroot
    #[arg(long, env = "ZKLB_ZK", value_name = "HOSTS", default_value = "127.0.0.1:2181")]
    zk: ConnectString,

    /// How long ZooKeeper keeps the nodes of a dead process
    #[arg(long, env = "ZKLB_SESSION_TIMEOUT", value_name = "TIME", default_value = "6s")]
    #[arg(value_parser = time_in(Duration::from_millis(100)..=Duration::from_hours(24)))]
    session_timeout: Duration,
}

impl ZooKeeperFlags {
    pub(crate) fn config(&self) -> Config {
        Config::new(self.zk.clone()).session_timeout(self.session_timeout)
    }
}

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct ServiceFlags {
    #[command(flatten)]
    zookeeper: ZooKeeperFlags,

    /// The service's name
    #[arg(long, env = "ZKLB_SERVICE", value_name = "NAME", default_value = "work", value_parser = name)]
    service: String,

    /// The folder that holds all services
    #[arg(long, env = "ZKLB_REGISTRY_PATH", value_name = "PATH", default_value = "/services")]
    registry_path: NodePath,
}

impl ServiceFlags {
    pub(crate) fn service(self) -> anyhow::Result<Service> {
        let ZooKeeperFlags { zk, session_timeout } = self.zookeeper;
        let service = Service::new(&zk.to_string(), &self.service)?;
        Ok(service.registry_path(self.registry_path).session_timeout(session_timeout))
    }
}

fn name(text: &str) -> anyhow::Result<String> {
    NodePath::default().child(text.trim())?;
    Ok(text.into())
}

pub(crate) fn zone(text: &str) -> anyhow::Result<String> {
    ensure!(text.len() <= 255, "it must be at most 255 bytes");
    Ok(text.trim().into())
}

pub(crate) fn size(text: &str) -> anyhow::Result<usize> {
    let size: ByteSize =
        text.trim().parse().map_err(|_| anyhow!("write a size such as 64KiB or 8MiB"))?;
    ensure!((ByteSize::kib(1)..=ByteSize::gib(1)).contains(&size), "it must be from 1KiB to 1GiB");
    Ok(size.as_u64() as usize)
}

pub(crate) fn ip(text: &str) -> anyhow::Result<IpAddr> {
    let host = text.parse::<Host>().ok();
    let localhost = host.as_ref().filter(|host| host.is_loopback()).map(|_| [127, 0, 0, 1].into());
    (host.and_then(|host| host.ip()).or(localhost))
        .context("write an IP address with no port, such as 0.0.0.0")
}

/// A lone port is on loopback. `:PORT` is on every address, as it is for Go programs.
pub(crate) fn listening_address(text: &str) -> anyhow::Result<SocketAddr> {
    let (ip, port) = match text.trim().rsplit_once(':') {
        None => (Some(Ipv4Addr::LOCALHOST.into()), text.trim()),
        Some(("", port)) => (Some(Ipv4Addr::UNSPECIFIED.into()), port),
        Some((host, port)) => (ip(host).ok(), port),
    };
    (ip.zip(port.parse().ok()).map(SocketAddr::from))
        .context("write a port, or an IP address and a port such as 0.0.0.0:9090")
}
