//! `work-server`: an echo server that registers itself.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::BoolishValueParser;
use zklb_server::{Address, Builder, Host, Monitor, Request, Server};

use crate::admin::AdminFlags;
use crate::flags::{ServiceFlags, ip, positive, size, time};
use crate::launch::raise_descriptor_limit;
use crate::signals;

/// Serves long-lived sessions that echo, and keeps their number in ZooKeeper
#[derive(Debug, clap::Args)]
#[command(name = "work-server", version, allow_negative_numbers = true)]
pub struct Flags {
    /// The port to listen on; 0 takes a free one
    #[arg(long, env = "ZKLB_PORT", default_value_t = 18080)]
    port: u16,

    /// The address to listen on [default: the local end of the route to ZooKeeper]
    #[arg(long, env = "ZKLB_BIND", value_name = "IP", value_parser = ip)]
    bind: Option<IpAddr>,

    /// What clients should dial, if not the address that is listened on
    #[arg(long, env = "ZKLB_ADVERTISE", value_name = "HOST[:PORT]", value_parser = advertised)]
    advertise: Option<(Host, Option<u16>)>,

    /// The exact cap on sessions [default: what the limit on open files allows]
    #[arg(long, env = "ZKLB_MAX_CONNECTIONS", value_name = "N", value_parser = positive)]
    max_connections: Option<NonZeroU32>,

    /// Capacity relative to the other servers
    #[arg(long, env = "ZKLB_WEIGHT", value_name = "N", default_value = "1", value_parser = positive)]
    weight: NonZeroU32,

    /// A label for where this server runs, published in its record
    #[arg(long, env = "ZKLB_ZONE", value_parser = zone)]
    zone: Option<String>,

    /// Active/standby: of this service's servers, only the elected one registers and admits
    #[arg(long, env = "ZKLB_HA", value_parser = BoolishValueParser::new())]
    ha: bool,

    /// How long accepted requests get to finish after SIGTERM or SIGINT
    #[arg(long, env = "ZKLB_DRAIN_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = time)]
    drain_timeout: Duration,

    /// The largest request or reply
    #[arg(long, env = "ZKLB_MAX_FRAME", value_name = "SIZE", default_value = "8MiB", value_parser = size)]
    max_frame: usize,

    /// The largest hello
    #[arg(long, env = "ZKLB_MAX_HELLO", value_name = "SIZE", default_value = "64KiB", value_parser = size)]
    max_hello: usize,

    /// How long a new connection has to shake hands
    #[arg(long, env = "ZKLB_HELLO_TIMEOUT", value_name = "TIME", default_value = "5s", value_parser = time)]
    hello_timeout: Duration,

    #[command(flatten)]
    admin: AdminFlags,

    #[command(flatten)]
    service: ServiceFlags,
}

fn advertised(text: &str) -> anyhow::Result<(Host, Option<u16>)> {
    let (host, port) = Address::split(text)?;
    ensure!(!host.is_wildcard(), "clients cannot dial a wildcard; name a real address");
    Ok((host, port))
}

fn zone(text: &str) -> anyhow::Result<String> {
    ensure!(text.len() <= 255, "it must be at most 255 bytes");
    Ok(text.trim().into())
}

impl Flags {
    fn settings(self) -> anyhow::Result<Builder> {
        let mut server = Server::builder()
            .register(self.service.service()?)
            .ha(self.ha)
            .weight(self.weight)
            .drain_timeout(self.drain_timeout)
            .max_frame(self.max_frame)
            .max_hello(self.max_hello)
            .hello_timeout(self.hello_timeout);
        if let Some(ip) = self.bind {
            server = server.ip(ip);
        }
        if let Some((host, port)) = self.advertise {
            server = server.advertise(host, port);
        }
        if let Some(cap) = self.max_connections {
            server = server.max_connections(cap);
        }
        if let Some(zone) = self.zone.filter(|zone| !zone.is_empty()) {
            server = server.zone(zone);
        }
        Ok(server)
    }
}

/// Serves until a signal, and then drains until a second one.
pub async fn run(flags: Flags) -> anyhow::Result<()> {
    raise_descriptor_limit()?;
    let (stop, port, admin) = (signals::stop()?, flags.port, flags.admin.bind().await?);
    let server = flags.settings()?.bind(port).await?;
    let _admin = admin.map(|admin| admin.serve(server.monitor(), Monitor::metrics, Monitor::ready));
    let echo = |request: Request| async { Ok(request.into_payload()) };
    // On the runtime's own threads, a new session starts without a hand-over between threads.
    Ok(tokio::spawn(server.serve(move |_| echo, stop)).await?)
}
