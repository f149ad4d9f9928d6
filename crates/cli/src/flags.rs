//! Readers for the values of flags.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use zklb_registry::Host;
pub(crate) use zklb_registry::value::{pace, percentage, positive, time, time_in};

/// A value that can be "off". Under its own name, clap would take an `Option` for an optional flag.
pub(crate) type OrOff<T> = Option<T>;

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
