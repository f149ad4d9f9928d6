//! The flags that make a `work-server` stand for a plain TCP program.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use clap::builder::BoolishValueParser;
use zklb_log::warn;
use zklb_protocols::has_lossless_moves;
use zklb_registry::ParseError;
use zklb_registry::settings;
use zklb_server::{Address, Bytes, StreamProtocol};
use zklb_sidecar::agent::AgentSettings;
use zklb_sidecar::{Check, Forwarder, ForwarderBuilder};

use super::escapes::unescape;
use crate::flags::control::ControlFlags;
use crate::flags::relay::RelayFlags;
use crate::flags::tls::ServerTlsFlags;
use crate::flags::{SettingFlag, listening_address, parser};
use crate::process::command_line::Typed;

pub(crate) const OF_FRAMES: &[&str] = &["concurrency", "max-requests", "max-frame", "max-buffered"];
const OF_CHECKS: &[&str] = &[
    "check-send",
    "check-expect",
    "check-interval",
    "check-timeout",
    "check-failures",
    "check-passes",
];
const OF_FORWARDERS: &[&str] =
    &["protocol", "plain", "accept-proxy", "proxy-protocol", "rebalance-streams"];
const OF_DATA_PATHS: &[&str] =
    &["port", "bind", "allow", "ha", "max-hello", "hello-timeout", "max-handshakes", "access-log"];
const OF_MOVES: &[&str] = &["rebalance-rate", "rebalance-tolerance"];

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Plain TCP programs", about = None, long_about = None)]
pub(super) struct ProgramFlags {
    /// Stand in front of this program, for "client-runner --listen" unless --plain; a lone port is on loopback
    #[arg(long, env = "ZKLB_FORWARD", value_name = "HOST:PORT", value_parser = program)]
    forward: Option<Address>,

    /// Register this local program, with its connections as the kernel counts them; a lone port is on loopback
    #[arg(long, env = "ZKLB_OBSERVE", value_name = "HOST:PORT", value_parser = program)]
    observe: Option<Address>,

    /// What the program speaks; its clients are then asked to reconnect in a drain, and for balance if that loses nothing
    #[arg(long, env = "ZKLB_PROTOCOL", ignore_case = true)]
    protocol: Option<ProtocolName>,

    /// Take any TCP client, with no listener, as from behind another balancer
    #[arg(long, env = "ZKLB_PLAIN", value_parser = BoolishValueParser::new())]
    plain: bool,

    /// Require a PROXY header, of either version, from that balancer
    #[arg(long, env = "ZKLB_ACCEPT_PROXY", value_parser = BoolishValueParser::new())]
    accept_proxy: bool,

    /// Begin each connection to the program with the client's address, in PROXY protocol version 2
    #[arg(long, env = "ZKLB_PROXY_PROTOCOL", value_parser = BoolishValueParser::new())]
    proxy_protocol: bool,

    /// Also make moves for balance that can lose something; without --protocol, reset the streams that must go
    #[arg(long, env = "ZKLB_REBALANCE_STREAMS", value_parser = BoolishValueParser::new())]
    rebalance_streams: bool,

    /// Tell HAProxy's agent-check the health, any drain and a weight here: 9777 for loopback, or :9777 for every address
    #[arg(long, env = "ZKLB_AGENT_CHECK", value_name = "ADDR", value_parser = listening_address)]
    pub(super) agent_check: Option<SocketAddr>,

    #[command(flatten)]
    relay: RelayFlags,

    #[command(flatten)]
    control: ControlFlags,

    /// What a health check sends, such as 'PING\r\n'; \xNN is any byte [default: it only connects]
    #[arg(long, env = "ZKLB_CHECK_SEND", value_name = "TEXT", value_parser = unescape)]
    #[arg(hide_env_values = true, allow_hyphen_values = true)]
    check_send: Option<Bytes>,

    /// What the program's answer or greeting must contain, such as '+PONG'
    #[arg(long, env = "ZKLB_CHECK_EXPECT", value_name = "TEXT", value_parser = unescape)]
    #[arg(allow_hyphen_values = true)]
    check_expect: Option<Bytes>,

    /// The pause between health checks
    #[arg(setting = &settings::CHECK_INTERVAL, value_parser = parser(&settings::CHECK_INTERVAL))]
    check_interval: Duration,

    /// How long a health check may take
    #[arg(setting = &settings::CHECK_TIMEOUT, value_parser = parser(&settings::CHECK_TIMEOUT))]
    check_timeout: Duration,

    /// The failed checks in a row that withdraw the program
    #[arg(setting = &settings::CHECK_FAILURES, value_parser = parser(&settings::CHECK_FAILURES))]
    check_failures: NonZeroU32,

    /// The passed checks in a row that bring it back; one that keeps failing must stay well for longer
    #[arg(setting = &settings::CHECK_PASSES, value_parser = parser(&settings::CHECK_PASSES))]
    check_passes: NonZeroU32,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum ProtocolName {
    Grpc,
    #[value(alias = "h2", alias = "h2c", alias = "http/2")]
    Http2,
    #[value(alias = "ws", alias = "websockets")]
    Websocket,
    Mqtt,
}

impl From<ProtocolName> for StreamProtocol {
    fn from(name: ProtocolName) -> Self {
        match name {
            ProtocolName::Grpc => Self::Grpc,
            ProtocolName::Http2 => Self::Http2,
            ProtocolName::Websocket => Self::WebSocket,
            ProtocolName::Mqtt => Self::Mqtt,
        }
    }
}

pub(super) enum Role {
    Echo,
    Forward(ForwarderBuilder, Option<StreamProtocol>),
    Observe(Address, Check),
}

fn program(text: &str) -> Result<Address, ParseError> {
    match text.trim().trim_start_matches(':') {
        port if !port.is_empty()
            && port.bytes().all(|byte| byte.is_ascii_digit())
            && !text.contains("::") =>
        {
            format!("127.0.0.1:{port}").parse()
        }
        _ => text.parse(),
    }
}

impl ProgramFlags {
    /// The settings of a process that has only this role.
    pub(super) fn process(&self) -> AgentSettings {
        // An observer relays nothing.
        let threads = self.forward.is_none().then_some(NonZeroUsize::MIN).or(self.relay.threads);
        AgentSettings { threads, control: self.control.control.clone(), ..AgentSettings::default() }
    }

    /// Warns of the flags that have no effect. They are no errors, since a saved agent's file may have them.
    pub(super) fn warn_of_idle_flags(&self, typed: &Typed, is_ha: bool) {
        let is_lossy = self.protocol.is_some_and(|it| !has_lossless_moves(it.into()));
        for (applies, flags, reason) in [
            (
                self.protocol.is_some() && typed.has("no-rebalance"),
                &["rebalance-streams"][..],
                "with --no-rebalance, unless a live setting overrules that",
            ),
            (is_ha, OF_MOVES, "with --ha, where nothing moves"),
            (!self.takes_hellos(), &["max-hello"], "with --plain, whose clients say no hello"),
            (
                is_lossy && !self.rebalance_streams,
                &["rebalance-tolerance"],
                "without --rebalance-streams",
            ),
        ] {
            for flag in flags.iter().filter(|flag| applies && typed.has(flag)) {
                warn!("--{flag} has no effect {reason}");
            }
        }
    }

    /// Whether its clients begin with a hello, if it has any of its own.
    pub(super) fn takes_hellos(&self) -> bool {
        self.forward.is_none() || !self.plain
    }

    pub(super) fn role(&self, typed: &Typed, is_ha: bool) -> anyhow::Result<Role> {
        let (forward, observe) =
            typed.either(("forward", self.forward.clone()), ("observe", self.observe.clone()))?;
        let forwards = forward.is_some();
        let observes = observe.is_some();
        let off_the_path =
            "cannot be used with --observe, which is off the data path; see --forward";
        typed.refuse(
            observes,
            &[OF_FORWARDERS, RelayFlags::NAMES, OF_DATA_PATHS, OF_MOVES, ServerTlsFlags::NAMES]
                .concat(),
            off_the_path,
        )?;
        typed.refuse(
            forwards || observes,
            OF_FRAMES,
            "is for framed sessions, not plain TCP programs",
        )?;
        typed.refuse(
            !forwards && !observes,
            &[OF_CHECKS, &["control", "agent-check"]].concat(),
            "needs --forward or --observe",
        )?;
        typed.refuse(!forwards, &[OF_FORWARDERS, RelayFlags::NAMES].concat(), "needs --forward")?;
        let protocol = self.protocol.map(StreamProtocol::from);
        let moves = self.rebalance_streams || protocol.is_some();
        typed.refuse(forwards && !moves, OF_MOVES, "needs --protocol or --rebalance-streams")?;
        typed.refuse(!self.plain, &["accept-proxy"], "needs --plain")?;
        typed.refuse(
            forwards && !self.plain,
            &["agent-check"],
            "needs --observe, or --plain to take HAProxy's connections",
        )?;
        typed.refuse(is_ha, &["rebalance-streams"], "cannot be used with --ha")?;

        let check = Check::default()
            .send(self.check_send.clone().unwrap_or_default())
            .expect(self.check_expect.clone().unwrap_or_default())
            .interval(self.check_interval)
            .timeout(self.check_timeout)
            .failures(self.check_failures)
            .passes(self.check_passes);
        Ok(match (forward, observe) {
            (Some(program), _) => Role::Forward(
                Forwarder::builder(program)
                    .check(check)
                    .proxy_protocol(self.proxy_protocol)
                    .rebalance_streams(self.rebalance_streams && !is_ha)
                    .plain(self.plain)
                    .accept_proxy(self.accept_proxy && self.plain)
                    .relaying(self.relay.settings()),
                protocol,
            ),
            (_, Some(program)) => Role::Observe(program, check),
            _ => Role::Echo,
        })
    }
}
