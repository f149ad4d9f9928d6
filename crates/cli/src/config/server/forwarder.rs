//! The configuration of a forwarder: `work-server --forward`.

use std::sync::{Arc, LazyLock};

use clap::builder::BoolishValueParser;
use zklb_protocols::is_database;
use zklb_server::Address;
use zklb_sidecar::Forwarder;
use zklb_sidecar::agent::{RoleSpec, Sidecar};

use super::settings::{
    Admission, DrainDelay, HealthCheck, REBALANCE_TUNING, Registration, StreamMoves,
};
use crate::config::error::ConfigError;
use crate::config::role::{Role, Selector, flags_of};
use crate::config::shared::{Keepalive, ProcessConfig};
use crate::config::sidecar::{Port, ShareSession, SidecarConfig};
use crate::config::sources::Sources;
use crate::config::tls::ServerTlsConfig;
use crate::config::values::program_address;
use crate::config::zookeeper::{ServiceConfig, ZooKeeperConfig};

pub(crate) static FORWARDER: Role = Role {
    name: "forwarder",
    selector: Some(Selector { setting: "forward", limitation: "sees no requests" }),
    flags: LazyLock::new(flags_of::<ForwarderConfig>),
};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Forwarding")]
pub(super) struct ForwarderConfig {
    /// Relay connections from listeners to this program; a lone port is on loopback
    #[arg(long, env = "ZKLB_FORWARD", value_name = "HOST:PORT", value_parser = program_address)]
    forward: Address,

    /// Accept any TCP client rather than listeners, as behind another balancer
    #[arg(long, env = "ZKLB_PLAIN", value_parser = BoolishValueParser::new())]
    plain: bool,

    /// With --plain, require a PROXY header of version 1 or 2
    #[arg(long, env = "ZKLB_ACCEPT_PROXY", value_parser = BoolishValueParser::new())]
    accept_proxy: bool,

    /// Send the program each client's address, in PROXY protocol version 2
    #[arg(long, env = "ZKLB_PROXY_PROTOCOL", value_parser = BoolishValueParser::new())]
    proxy_protocol: bool,

    #[command(flatten)]
    keepalive: Keepalive,

    #[command(flatten)]
    admission: Admission,

    #[command(flatten)]
    health: HealthCheck,

    #[command(flatten)]
    moves: StreamMoves,

    #[command(flatten)]
    delay: DrainDelay,

    #[command(flatten)]
    registration: Registration,

    #[command(flatten)]
    tls: ServerTlsConfig,

    #[command(flatten)]
    process: ProcessConfig,

    #[command(flatten)]
    service: ServiceConfig,
}

impl ForwarderConfig {
    pub(super) fn read(sources: &Sources) -> Result<Self, ConfigError> {
        let mut config: Self = sources.fill()?;
        let never_moves = config.moves.protocol().is_none() && !config.moves.rebalance_streams;
        sources.refuse_if(
            never_moves,
            REBALANCE_TUNING,
            "needs --protocol or --rebalance-streams",
        )?;
        sources.refuse_if(!config.plain, &["accept-proxy", "drain-delay"], "needs --plain")?;
        if config.moves.protocol().is_some_and(is_database) {
            let problem = "a database is not forwarded to; use --observe with this --protocol, and give it to the listeners too";
            return Err(ConfigError::usage("protocol", problem));
        }
        config.health.choose_method(sources)?;
        sources.refuse_if(
            !config.plain,
            &["agent-check"],
            "needs --observe, or --plain to take HAProxy's connections",
        )?;
        sources.refuse_if(
            config.admission.ha,
            &["rebalance-streams"],
            "cannot be used with --ha",
        )?;
        sources.warn_if(config.plain, &["max-hello"], "with --plain, whose clients send no hello");
        config.admission.warn_of_unused(sources);
        config.moves.warn_of_unused(sources);

        // Where these two do not apply they have come from a variable or the top of a file, and are ignored.
        config.accept_proxy &= config.plain;
        config.moves.rebalance_streams &= !config.admission.ha;
        Ok(config)
    }
}

impl SidecarConfig for ForwarderConfig {
    fn role(&self) -> &'static Role {
        &FORWARDER
    }

    fn spec(&self, share: ShareSession<'_>) -> Result<RoleSpec, ConfigError> {
        let tls = self.tls.load()?;
        let service = self.service.load()?;
        let name = service.name().to_owned();
        let mut server = self
            .admission
            .apply(self.registration.builder(share(service)))
            .stream_protocol(self.moves.protocol())
            .tls(tls.clone());
        server = match self.plain {
            true => server.drain_delay(self.delay.drain_delay),
            false => server.max_hello(self.admission.max_hello),
        };
        let forwarder = Forwarder::builder(self.forward.clone())
            .check(self.health.check())
            .plain(self.plain)
            .accept_proxy(self.accept_proxy)
            .proxy_protocol(self.proxy_protocol)
            .rebalance_streams(self.moves.rebalance_streams)
            .relaying(self.keepalive.relaying());
        let port = self.admission.port;
        let mut spec = RoleSpec::new(name, Sidecar::Forwarder { forwarder, server, port });
        spec.agent_check = self.health.agent_check;
        spec.reload_tls = tls.map(|tls| Arc::new(move || tls.reload()) as _);
        Ok(spec)
    }

    fn process(&self) -> ProcessConfig {
        self.process.clone()
    }

    fn zookeeper(&self) -> &ZooKeeperConfig {
        &self.service.zookeeper
    }

    fn ports(&self) -> Vec<Port> {
        let own = Port { ip: self.admission.bind, number: self.admission.port };
        [own].into_iter().chain(self.health.agent_check.map(Port::from)).collect()
    }
}
