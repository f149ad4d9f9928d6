//! `work-server`: an echo server that registers itself, or the sidecar of a plain TCP program.

mod escapes;
mod program_flags;

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::BoolishValueParser;
use zklb_registry::value::{or_off, weight};
use zklb_server::{Address, Builder, Host, Monitor, Request, Server, ServerTls};
use zklb_sidecar::Observer;

use self::program_flags::{ProgramFlags, Role};
use crate::admin::{Admin, AdminFlags};
use crate::command_line::Typed;
use crate::flags::{OrOff, ip, pace, percentage, positive, size, time, time_in, zone};
use crate::launch::raise_descriptor_limit;
use crate::tls_flags::ServerTlsFlags;
use crate::zookeeper_flags::ServiceFlags;
use crate::{reload, signals};

/// Serves long-lived sessions that echo, and keeps their number in ZooKeeper
///
/// With --forward or --observe it stands for a plain TCP program, such as Redis, instead.
#[derive(Debug, clap::Args)]
#[command(name = "work-server", version, allow_negative_numbers = true)]
#[command(after_help = "What \"zklb config\" sets overrules the flag of the same name.")]
pub struct Flags {
    #[command(flatten)]
    typed: Typed,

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

    /// The most requests to run at once; more are shed, and do not run
    #[arg(long, env = "ZKLB_MAX_REQUESTS", value_name = "N", default_value = "off")]
    #[arg(value_parser = or_off(positive))]
    max_requests: OrOff<NonZeroU32>,

    /// Capacity relative to the other servers
    #[arg(long, env = "ZKLB_WEIGHT", value_name = "N", default_value = "1", value_parser = weight)]
    weight: NonZeroU32,

    /// Where this server runs, for clients that prefer a zone
    #[arg(long, env = "ZKLB_ZONE", value_parser = zone)]
    zone: Option<String>,

    /// Active/standby: of this service's servers, only the elected one registers and admits
    #[arg(long, env = "ZKLB_HA", value_parser = BoolishValueParser::new())]
    ha: bool,

    /// Keep the sessions that are over this server's fair share, rather than move them
    #[arg(long, env = "ZKLB_NO_REBALANCE", value_parser = BoolishValueParser::new())]
    no_rebalance: bool,

    /// The most sessions to move in a second
    #[arg(long, env = "ZKLB_REBALANCE_RATE", value_name = "N", default_value = "100", value_parser = pace)]
    rebalance_rate: f64,

    /// The gap to the least loaded server that moves nothing
    #[arg(long, env = "ZKLB_REBALANCE_TOLERANCE", value_name = "PERCENT", default_value = "1%")]
    #[arg(value_parser = percentage)]
    rebalance_tolerance: f64,

    /// Raise this server's share from a tenth to the whole over this time
    #[arg(long, env = "ZKLB_SLOW_START", value_name = "TIME", default_value = "0s")]
    #[arg(value_parser = time_in(Duration::ZERO..=Duration::from_hours(24)))]
    slow_start: Duration,

    /// How long sessions get to move and requests to finish after SIGTERM or SIGINT
    #[arg(long, env = "ZKLB_DRAIN_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = time)]
    drain_timeout: Duration,

    /// The largest request or reply
    #[arg(long, env = "ZKLB_MAX_FRAME", value_name = "SIZE", default_value = "8MiB", value_parser = size)]
    max_frame: usize,

    /// The largest hello
    #[arg(long, env = "ZKLB_MAX_HELLO", value_name = "SIZE", default_value = "64KiB", value_parser = hello_size)]
    max_hello: usize,

    /// How long a new connection has to shake hands
    #[arg(long, env = "ZKLB_HELLO_TIMEOUT", value_name = "TIME", default_value = "5s", value_parser = time)]
    hello_timeout: Duration,

    /// The most connections that have yet to say hello; the oldest make room for more
    #[arg(long, env = "ZKLB_MAX_HANDSHAKES", value_name = "N", default_value = "1024", value_parser = positive)]
    max_handshakes: NonZeroU32,

    #[command(flatten)]
    admin: AdminFlags,

    #[command(flatten)]
    program: ProgramFlags,

    #[command(flatten)]
    tls: ServerTlsFlags,

    #[command(flatten)]
    service: ServiceFlags,
}

fn advertised(text: &str) -> anyhow::Result<(Host, Option<u16>)> {
    let (host, port) = Address::split(text)?;
    ensure!(!host.is_wildcard(), "clients cannot dial a wildcard; name a real address");
    Ok((host, port))
}

fn hello_size(text: &str) -> anyhow::Result<usize> {
    let size = size(text)?;
    ensure!(size >= 8 << 10, "it must be at least 8KiB, so that a session's state fits");
    Ok(size)
}

impl Flags {
    fn settings(self) -> anyhow::Result<Builder> {
        let mut server = Server::builder()
            .register(self.service.service()?)
            .ha(self.ha)
            .max_connections(self.max_connections)
            .max_requests(self.max_requests)
            .weight(self.weight)
            .rebalance(!self.no_rebalance)
            .rebalance_rate(self.rebalance_rate)
            .rebalance_tolerance(self.rebalance_tolerance)
            .slow_start(self.slow_start)
            .drain_timeout(self.drain_timeout)
            .max_frame(self.max_frame)
            .max_hello(self.max_hello)
            .max_handshakes(self.max_handshakes)
            .hello_timeout(self.hello_timeout);
        if let Some(ip) = self.bind {
            server = server.ip(ip);
        }
        if let Some((host, port)) = self.advertise {
            server = server.advertise(host, port);
        }
        if let Some(zone) = self.zone.filter(|zone| !zone.is_empty()) {
            server = server.zone(zone);
        }
        Ok(server)
    }
}

/// Serves until a signal, and then drains until a second one.
pub async fn run(flags: Flags) -> anyhow::Result<()> {
    let role = flags.program.role(&flags.typed)?;
    raise_descriptor_limit()?;
    let (stop, port, admin) = (signals::stop()?, flags.port, flags.admin.bind().await?);
    let tls = if matches!(role, Role::Observe(..)) { None } else { flags.tls.load()? };
    let _reload = reload::on_hangup(tls.clone(), ServerTls::reload, &flags.service)?;
    let settings = flags.settings()?.tls(tls);
    // On the runtime's own threads, a new session starts without a hand-over between threads.
    let (monitor, serving) = match role {
        Role::Echo => {
            let server = settings.bind(port).await?;
            let echo = |request: Request| async { Ok(request.into_payload()) };
            (
                admin.as_ref().map(|_| server.monitor()),
                tokio::spawn(server.serve(move |_| echo, stop)),
            )
        }
        Role::Forward(forwarder) => {
            let forwarder = forwarder.bind(settings, port).await?;
            (admin.as_ref().map(|_| forwarder.monitor()), tokio::spawn(forwarder.serve(stop)))
        }
        Role::Observe(program, check) => {
            let observer = Observer::new(program, settings).await?.check(check);
            (admin.as_ref().map(|_| observer.monitor()), tokio::spawn(observer.serve(stop)))
        }
    };
    let serve =
        |(admin, monitor): (Admin, _)| admin.serve(monitor, Monitor::metrics, Monitor::ready);
    let _admin = admin.zip(monitor).map(serve);
    Ok(serving.await?)
}
