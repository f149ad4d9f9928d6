//! `client-runner --listen`.

use std::net::SocketAddr;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use zklb_registry::settings;
use zklb_server::Networks;
use zklb_sidecar::agent::AgentSettings;
use zklb_sidecar::{Listener, ListenerBuilder};

use crate::flags::access_log::AccessLogFlags;
use crate::flags::control::ControlFlags;
use crate::flags::relay::RelayFlags;
use crate::flags::{SettingFlag, listening_address, parser};
use crate::process::command_line::Typed;

pub(super) const OF_REQUESTS: &[&str] = &[
    "no-retry",
    "fallback",
    "timeout",
    "retries",
    "retry-budget",
    "retry-floor",
    "max-in-flight",
    "max-queued",
    "breaker-threshold",
    "breaker-calls",
    "breaker-window",
];

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Plain TCP clients", about = None, long_about = None)]
pub(super) struct ListenFlags {
    /// Relay each connection made here to a server: 7000 for loopback, :7000 for every address, or an IP address and a port
    #[arg(long, env = "ZKLB_LISTEN", value_name = "ADDR", value_parser = listening_address)]
    pub(super) listen: Option<SocketAddr>,

    /// Admit only clients on loopback and in these networks, such as 10.0.0.0/8 [default: any that can reach the port]
    #[arg(long, env = "ZKLB_ALLOW", value_name = "CIDR,...")]
    allow: Option<Networks>,

    /// Begin each connection to a plain server with the client's address, in PROXY protocol version 2
    #[arg(long, env = "ZKLB_LISTEN_PROXY_PROTOCOL", value_parser = BoolishValueParser::new())]
    proxy_protocol: bool,

    /// How long streams get to end after SIGTERM or SIGINT; no live setting overrules it
    #[arg(setting = &settings::DRAIN_TIMEOUT, value_parser = parser(&settings::DRAIN_TIMEOUT))]
    drain_timeout: Duration,

    #[command(flatten)]
    relay: RelayFlags,

    #[command(flatten)]
    control: ControlFlags,

    #[command(flatten)]
    pub(super) access_log: AccessLogFlags,
}

pub(super) fn vet(typed: &Typed, listens: bool) -> anyhow::Result<()> {
    typed.refuse(
        !listens,
        &[
            &["allow", "drain-timeout", "proxy-protocol", "control", "access-log"],
            RelayFlags::NAMES,
        ]
        .concat(),
        "needs --listen",
    )?;
    typed.refuse(
        listens,
        &["key"],
        "cannot be used with --listen, whose key is the client's IP address",
    )?;
    typed.refuse(listens, OF_REQUESTS, "cannot be used with --listen, which sees no requests")
}

impl ListenFlags {
    pub(super) fn listener(&self) -> ListenerBuilder {
        Listener::builder()
            .allow(self.allow.clone())
            .relaying(self.relay.settings())
            .drain_timeout(self.drain_timeout)
            .proxy_protocol(self.proxy_protocol)
    }

    /// The settings of a process that has only this role.
    pub(super) fn process(&self) -> AgentSettings {
        let control = self.control.control.clone();
        AgentSettings { threads: self.relay.threads, control, ..AgentSettings::default() }
    }
}
