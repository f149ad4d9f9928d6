//! `work-server`: an echo server that registers itself, or the sidecar of a plain TCP program.

mod escapes;
mod program_flags;

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::builder::BoolishValueParser;
use zklb_log::warn;
use zklb_registry::{Service, settings};
use zklb_server::{Builder, Concurrent, Host, Monitor, Networks, Request, Server, ServerTls};
use zklb_sidecar::agent::{AgentSettings, RoleSpec, Sidecar};

pub(crate) use self::program_flags::OF_FRAMES;
use self::program_flags::{ProgramFlags, Role};
use crate::flags::access_log::AccessLogFlags;
use crate::flags::admin::AdminFlags;
use crate::flags::reload;
use crate::flags::tls::ServerTlsFlags;
use crate::flags::zookeeper::ServiceFlags;
use crate::flags::{OrOff, SettingFlag, ip, parser, zone};
use crate::process::command_line::Typed;
use crate::process::launch::raise_descriptor_limit;
use crate::process::signals;
use crate::sidecars;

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

    /// Admit only peers in these networks, such as 10.0.0.0/8,127.0.0.1 [default: any that can reach the port]
    #[arg(long, env = "ZKLB_ALLOW", value_name = "CIDR,...")]
    allow: Option<Networks>,

    /// What clients should dial, if not the address that is listened on
    #[arg(long, env = "ZKLB_ADVERTISE", value_name = "HOST[:PORT]", value_parser = advertised)]
    advertise: Option<(Host, Option<u16>)>,

    /// The exact cap on sessions [default: what the limit on open files allows]
    #[arg(optional_setting = &settings::MAX_CONNECTIONS, value_parser = parser(&settings::MAX_CONNECTIONS))]
    max_connections: Option<NonZeroU32>,

    /// The most requests to run at once; more are shed, and do not run
    #[arg(setting = &settings::MAX_REQUESTS, value_parser = parser(&settings::MAX_REQUESTS))]
    max_requests: OrOff<NonZeroU32>,

    /// Run up to this many requests of a session at once, and reply as they end, rather than in order
    #[arg(long, env = "ZKLB_CONCURRENCY", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    concurrency: Option<u16>,

    /// Capacity relative to the other servers
    #[arg(setting = &settings::WEIGHT, value_parser = parser(&settings::WEIGHT))]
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
    #[arg(setting = &settings::REBALANCE_RATE, value_parser = parser(&settings::REBALANCE_RATE))]
    rebalance_rate: f64,

    /// The gap to the least loaded server that moves nothing
    #[arg(setting = &settings::REBALANCE_TOLERANCE, value_parser = parser(&settings::REBALANCE_TOLERANCE))]
    rebalance_tolerance: f64,

    /// Raise this server's share from a tenth to the whole over this time
    #[arg(setting = &settings::SLOW_START, value_parser = parser(&settings::SLOW_START))]
    slow_start: Duration,

    /// How long sessions get to move and requests to finish after SIGTERM or SIGINT
    #[arg(setting = &settings::DRAIN_TIMEOUT, value_parser = parser(&settings::DRAIN_TIMEOUT))]
    drain_timeout: Duration,

    /// The largest request or reply
    #[arg(setting = &settings::MAX_FRAME, value_parser = parser(&settings::MAX_FRAME))]
    max_frame: usize,

    /// The most memory for all sessions' unanswered requests and unread replies together
    #[arg(setting = &settings::MAX_BUFFERED, value_parser = parser(&settings::MAX_BUFFERED))]
    max_buffered: usize,

    /// The largest hello
    #[arg(setting = &settings::MAX_HELLO, value_parser = parser(&settings::MAX_HELLO))]
    max_hello: usize,

    /// How long a new connection has to shake hands
    #[arg(setting = &settings::HELLO_TIMEOUT, value_parser = parser(&settings::HELLO_TIMEOUT))]
    hello_timeout: Duration,

    /// The most connections that have yet to say hello; the oldest make room for more
    #[arg(setting = &settings::MAX_HANDSHAKES, value_parser = parser(&settings::MAX_HANDSHAKES))]
    max_handshakes: NonZeroU32,

    #[command(flatten)]
    admin: AdminFlags,

    #[command(flatten)]
    access_log: AccessLogFlags,

    #[command(flatten)]
    program: ProgramFlags,

    #[command(flatten)]
    tls: ServerTlsFlags,

    #[command(flatten)]
    service: ServiceFlags,
}

fn advertised(text: &str) -> anyhow::Result<(Host, Option<u16>)> {
    let (host, port) = zklb_net::host_and_port(text)?;
    ensure!(!host.is_wildcard(), "clients cannot dial a wildcard; name a real address");
    Ok((host, port))
}

impl Flags {
    /// The settings that every kind of server has. A variable may be meant for another kind, so the rest are added
    /// only where they apply.
    fn settings(&self, service: Service) -> Builder {
        let mut server = Server::builder()
            .register(service)
            .ha(self.ha)
            .max_connections(self.max_connections)
            .weight(self.weight)
            .rebalance(!self.no_rebalance)
            .rebalance_rate(self.rebalance_rate)
            .rebalance_tolerance(self.rebalance_tolerance)
            .slow_start(self.slow_start)
            .drain_timeout(self.drain_timeout);
        if let Some((host, port)) = self.advertise.clone() {
            server = server.advertise(host, port);
        }
        if let Some(zone) = self.zone.clone().filter(|zone| !zone.is_empty()) {
            server = server.zone(zone);
        }
        server
    }

    /// Adds the settings of a server that takes connections itself.
    fn with_port(&self, server: Builder) -> Builder {
        self.program.warn_of_idle_flags(&self.typed, self.ha);
        let mut server = server
            .allow(self.allow.clone())
            .max_handshakes(self.max_handshakes)
            .hello_timeout(self.hello_timeout);
        if let Some(ip) = self.bind {
            server = server.ip(ip);
        }
        if self.program.takes_hellos() { server.max_hello(self.max_hello) } else { server }
    }

    /// The forwarder or observer that these describe, with its TLS files. `join` gives its service a session.
    pub(crate) fn sidecar(
        &self,
        join: impl FnOnce(Service) -> Service,
    ) -> anyhow::Result<RoleSpec> {
        let role = self.program.role(&self.typed, self.ha)?;
        let tls = if matches!(role, Role::Observe(..)) { None } else { self.tls.load()? };
        let service = self.service.service()?;
        let name = service.name().to_owned();
        let server = self.settings(join(service)).tls(tls.clone());
        let sidecar = match role {
            Role::Forward(forwarder, protocol) => {
                let server = self.with_port(server).stream_protocol(protocol);
                Sidecar::Forwarder { forwarder, server, port: self.port }
            }
            Role::Observe(program, check) => {
                if self.allow.is_some() {
                    warn!("allow does not guard {program}, since an observer is off the data path");
                }
                Sidecar::Observer { check, server, program }
            }
            Role::Echo => bail!("a server needs --forward or --observe"),
        };
        let mut role = RoleSpec::new(name, sidecar);
        role.reload_tls = tls.map(|tls| Arc::new(move || tls.reload()) as _);
        role.agent_check = self.program.agent_check;
        Ok(role)
    }
}

/// Serves until a signal, and then drains until a second one.
pub async fn run(flags: Flags) -> anyhow::Result<()> {
    if let Role::Echo = flags.program.role(&flags.typed, flags.ha)? {
        return echo(flags).await;
    }
    let host = sidecars::Host::new()?;
    let _log = flags.access_log.open()?;
    let role = flags.sidecar(|service| host.join(service))?;
    let _reload = reload::on_hangup(role.reload_tls.clone(), |reload| reload(), &flags.service)?;
    let settings = AgentSettings { admin: flags.admin.admin, ..flags.program.process() };
    host.run(settings, vec![role], ()).await
}

async fn echo(flags: Flags) -> anyhow::Result<()> {
    raise_descriptor_limit()?;
    let _log = flags.access_log.open()?;
    let stop = signals::stop()?;
    let admin = flags.admin.bind().await?;
    let tls = flags.tls.load()?;
    let _reload = reload::on_hangup(tls.clone(), ServerTls::reload, &flags.service)?;
    let server = flags
        .with_port(flags.settings(flags.service.service()?))
        .stateless(true)
        .max_requests(flags.max_requests)
        .max_frame(flags.max_frame)
        .max_buffered(flags.max_buffered)
        .tls(tls);
    let server = server.admin(admin.as_ref().and_then(|it| it.0.local_addr().ok()));
    let server = server.bind(flags.port).await?;
    let _admin = admin.map(|admin| admin.serve(server.monitor(), Monitor::metrics, Monitor::ready));
    let echo = |request: Request| async { Ok(request.into_payload()) };
    // On the runtime's own threads, a new session starts without a hand-over between threads.
    let serving = match flags.concurrency {
        None => tokio::spawn(server.serve(move |_| echo, stop)),
        Some(limit) => {
            tokio::spawn(server.serve(move |_| Concurrent::new(echo, limit.into()), stop))
        }
    };
    Ok(serving.await?)
}
