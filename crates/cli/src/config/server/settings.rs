//! The groups of settings that several kinds of server share.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use zklb_protocols::has_lossless_moves;
use zklb_registry::{Service, settings};
use zklb_server::{Balance, Builder, Bytes, Host, Server, StreamProtocol};
use zklb_sidecar::{Check, CheckUrl, OnDown};

use crate::config::error::ConfigError;
use crate::config::escapes::unescape;
use crate::config::shared::{AllowList, DrainTimeout, Zone};
use crate::config::sources::Sources;
use crate::config::values::{self, ProtocolName, SettingFlag, parser};

/// The settings that mean nothing to a server whose connections never move.
pub(super) const REBALANCE_TUNING: &[&str] = &["rebalance-rate", "rebalance-tolerance"];

/// What every server publishes about itself, and how it keeps to its share.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Registration")]
pub(super) struct Registration {
    /// What clients should dial [default: the listening address]
    #[arg(long, env = "ZKLB_ADVERTISE", value_name = "HOST[:PORT]", value_parser = values::advertised_address)]
    advertise: Option<(Host, Option<u16>)>,

    /// The cap on connections [default: what open files allow]
    #[arg(optional_setting = &settings::MAX_CONNECTIONS, value_parser = parser(&settings::MAX_CONNECTIONS))]
    max_connections: Option<NonZeroU32>,

    /// Capacity relative to the other servers
    #[arg(setting = &settings::WEIGHT, value_parser = parser(&settings::WEIGHT))]
    weight: NonZeroU32,

    /// Raise this server's share from a tenth to the whole over this time, whenever it comes up
    #[arg(setting = &settings::SLOW_START, value_parser = parser(&settings::SLOW_START))]
    slow_start: Duration,

    #[command(flatten)]
    zone: Zone,

    #[command(flatten)]
    rebalancing: Rebalancing,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Moving connections")]
struct Rebalancing {
    /// What to keep level with the other servers: connections, or work, which is busy time or else bytes
    #[arg(setting = &settings::BALANCE, value_parser = parser(&settings::BALANCE))]
    balance: Balance,

    /// Keep the connections that are over this server's share
    #[arg(long, env = "ZKLB_NO_REBALANCE", value_parser = BoolishValueParser::new())]
    no_rebalance: bool,

    /// The most connections to move in a second
    #[arg(setting = &settings::REBALANCE_RATE, value_parser = parser(&settings::REBALANCE_RATE))]
    rebalance_rate: f64,

    /// Move nothing while the gap to the least loaded server is within this
    #[arg(setting = &settings::REBALANCE_TOLERANCE, value_parser = parser(&settings::REBALANCE_TOLERANCE))]
    rebalance_tolerance: f64,

    #[command(flatten)]
    drain: DrainTimeout,
}

impl Registration {
    pub(super) fn builder(&self, service: Service) -> Builder {
        let mut server = Server::builder()
            .register(service)
            .max_connections(self.max_connections)
            .weight(self.weight)
            .slow_start(self.slow_start)
            .balance(self.rebalancing.balance)
            .rebalance(!self.rebalancing.no_rebalance)
            .rebalance_rate(self.rebalancing.rebalance_rate)
            .rebalance_tolerance(self.rebalancing.rebalance_tolerance)
            .drain_timeout(self.rebalancing.drain.drain_timeout);
        if let Some((host, port)) = self.advertise.clone() {
            server = server.advertise(host, port);
        }
        if let Some(zone) = self.zone.name() {
            server = server.zone(zone);
        }
        server
    }
}

/// The settings of a server that accepts connections itself, which an observer does not.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Accepting connections")]
pub(super) struct Admission {
    /// The port to listen on; 0 takes a free one
    #[arg(long, env = "ZKLB_PORT", default_value_t = 18080)]
    pub(super) port: u16,

    /// The address to listen on [default: the one that reaches ZooKeeper]
    #[arg(long, env = "ZKLB_BIND", value_name = "IP", value_parser = values::ip)]
    pub(super) bind: Option<IpAddr>,

    #[command(flatten)]
    allowed: AllowList,

    /// Active/standby: only the service's elected server registers and admits
    #[arg(long, env = "ZKLB_HA", value_parser = BoolishValueParser::new())]
    pub(super) ha: bool,

    /// The largest hello that a client may send
    #[arg(setting = &settings::MAX_HELLO, value_parser = parser(&settings::MAX_HELLO))]
    pub(super) max_hello: usize,

    /// How long a new connection has for its handshake
    #[arg(setting = &settings::HELLO_TIMEOUT, value_parser = parser(&settings::HELLO_TIMEOUT))]
    hello_timeout: Duration,

    /// The most unfinished handshakes; the oldest are closed to make room
    #[arg(setting = &settings::MAX_HANDSHAKES, value_parser = parser(&settings::MAX_HANDSHAKES))]
    max_handshakes: NonZeroU32,
}

impl Admission {
    pub(super) fn warn_of_unused(&self, sources: &Sources) {
        sources.warn_if(self.ha, REBALANCE_TUNING, "with --ha, where nothing moves");
    }

    /// Adds these settings to `server`, except `max_hello`, which not every such server has a use for.
    pub(super) fn apply(&self, server: Builder) -> Builder {
        let server = server
            .ha(self.ha)
            .allow(self.allowed.allow.clone())
            .max_handshakes(self.max_handshakes)
            .hello_timeout(self.hello_timeout);
        self.bind.into_iter().fold(server, Builder::ip)
    }
}

/// How a forwarder or an observer has its program's clients reconnect elsewhere.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Moving connections")]
pub(super) struct StreamMoves {
    /// The program's protocol, in which it is checked and its clients are asked to reconnect; an observer needs listeners with --protocol for that
    #[arg(long, env = "ZKLB_PROTOCOL", ignore_case = true)]
    protocol: Option<ProtocolName>,

    /// Also make moves for balance that can lose something; a forwarder without --protocol resets streams, and an observer takes only its own flag or key
    #[arg(long, env = "ZKLB_REBALANCE_STREAMS", value_parser = BoolishValueParser::new())]
    pub(super) rebalance_streams: bool,
}

impl StreamMoves {
    pub(super) fn protocol(&self) -> Option<StreamProtocol> {
        self.protocol.map(Into::into)
    }

    pub(super) fn warn_of_unused(&self, sources: &Sources) {
        let Some(protocol) = self.protocol() else { return };
        sources.warn_if(
            sources.is_explicit("no-rebalance"),
            &["rebalance-streams"],
            "with --no-rebalance, unless a live setting overrules that",
        );
        sources.warn_if(
            !has_lossless_moves(protocol) && !self.rebalance_streams,
            &["rebalance-tolerance"],
            "without --rebalance-streams",
        );
    }
}

/// How a forwarder or an observer checks its program.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Health checks")]
pub(super) struct HealthCheck {
    /// What a check sends, with the escapes \r \n \t \0 \\ \xNN; an answer is then required [default: nothing]
    #[arg(long, env = "ZKLB_CHECK_SEND", value_name = "TEXT", value_parser = unescape)]
    #[arg(hide_env_values = true, allow_hyphen_values = true)]
    check_send: Option<Bytes>,

    /// What the first 16 KiB of the answer or greeting must contain [default: anything]
    #[arg(long, env = "ZKLB_CHECK_EXPECT", value_name = "TEXT", value_parser = unescape)]
    #[arg(allow_hyphen_values = true)]
    check_expect: Option<Bytes>,

    /// Check by a GET that must give a status from 200 to 399: /PATH, :PORT/PATH or a whole http URL
    #[arg(long, env = "ZKLB_CHECK_HTTP", value_name = "URL", hide_env_values = true)]
    check_http: Option<CheckUrl>,

    /// Check by a shell command that must succeed; it finds the program's address in ZKLB_PROGRAM
    #[arg(long, env = "ZKLB_CHECK_COMMAND", value_name = "CMD", hide_env_values = true)]
    #[arg(value_parser = shell_command)]
    check_command: Option<String>,

    /// Only check that the port is open, which is the default without --protocol
    #[arg(long, env = "ZKLB_CHECK_TCP", value_parser = BoolishValueParser::new())]
    check_tcp: bool,

    /// What becomes of open streams when the program goes down
    #[arg(
        long,
        env = "ZKLB_ON_DOWN",
        value_name = "ACTION",
        default_value = "keep",
        ignore_case = true
    )]
    on_down: OnDownName,

    /// The pause between checks
    #[arg(setting = &settings::CHECK_INTERVAL, value_parser = parser(&settings::CHECK_INTERVAL))]
    check_interval: Duration,

    /// How long a check may take
    #[arg(setting = &settings::CHECK_TIMEOUT, value_parser = parser(&settings::CHECK_TIMEOUT))]
    check_timeout: Duration,

    /// The failed checks in a row that withdraw the program
    #[arg(setting = &settings::CHECK_FAILURES, value_parser = parser(&settings::CHECK_FAILURES))]
    check_failures: NonZeroU32,

    /// The passed checks in a row that bring it back; a flapping program waits longer
    #[arg(setting = &settings::CHECK_PASSES, value_parser = parser(&settings::CHECK_PASSES))]
    check_passes: NonZeroU32,

    /// Take the program's work from this Prometheus metric, for --balance work; a counter counts by its growth
    #[arg(long, env = "ZKLB_WORK_METRIC", value_name = "NAME", value_parser = metric_name)]
    work_metric: Option<String>,

    /// Where the program's metrics are: /PATH, :PORT/PATH or a whole http URL
    #[arg(
        long,
        env = "ZKLB_WORK_METRIC_URL",
        value_name = "URL",
        default_value = "/metrics",
        hide_env_values = true
    )]
    work_metric_url: CheckUrl,

    /// Answer HAProxy's agent-check: 9777 on loopback, :9777 on every address
    #[arg(long, env = "ZKLB_AGENT_CHECK", value_name = "ADDR", value_parser = values::listening_address)]
    pub(super) agent_check: Option<SocketAddr>,
}

/// The values of `--on-down`.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum OnDownName {
    Keep,
    Close,
}

/// An empty command would pass every check.
fn shell_command(text: &str) -> anyhow::Result<String> {
    anyhow::ensure!(!text.trim().is_empty(), "it is empty; write a command");
    Ok(text.into())
}

fn metric_name(text: &str) -> anyhow::Result<String> {
    let name = text.trim();
    let is_name =
        !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || "_:".contains(it));
    anyhow::ensure!(
        is_name,
        "write a name alone, such as process_cpu_seconds_total; all its labels are summed"
    );
    Ok(name.into())
}

impl HealthCheck {
    /// Keeps the one kind of check that applies. An explicit one wins over those from variables or the top of a file.
    pub(super) fn choose_method(&mut self, sources: &Sources) -> Result<(), ConfigError> {
        sources.refuse_if(
            self.work_metric.is_none(),
            &["work-metric-url"],
            "needs --work-metric",
        )?;
        const METHODS: [&[&str]; 4] =
            [&["check-send", "check-expect"], &["check-http"], &["check-command"], &["check-tcp"]];
        let chosen = |is_given: &dyn Fn(&str) -> bool| {
            Vec::from_iter(
                METHODS.iter().filter_map(|it| it.iter().copied().find(|it| is_given(it))),
            )
        };
        let explicit = chosen(&|setting| sources.is_explicit(setting));
        let given =
            if explicit.is_empty() { chosen(&|setting| sources.is_on(setting)) } else { explicit };
        if let [one, other, ..] = given[..] {
            let problem = format!("--{one} and --{other} are two kinds of check; keep one");
            return Err(ConfigError::usage(other, problem));
        }
        let is_chosen =
            |method: usize| given.iter().any(|setting| METHODS[method].contains(setting));
        self.check_send.take_if(|_| !is_chosen(0));
        self.check_expect.take_if(|_| !is_chosen(0));
        self.check_http.take_if(|_| !is_chosen(1));
        self.check_command.take_if(|_| !is_chosen(2));
        self.check_tcp &= is_chosen(3);
        Ok(())
    }

    pub(super) fn check(&self) -> Check {
        let mut check = Check::default()
            .interval(self.check_interval)
            .timeout(self.check_timeout)
            .failures(self.check_failures)
            .passes(self.check_passes)
            .on_down(match self.on_down {
                OnDownName::Keep => OnDown::Keep,
                OnDownName::Close => OnDown::Close,
            });
        check = self.check_send.clone().into_iter().fold(check, Check::send);
        check = self.check_expect.clone().into_iter().fold(check, Check::expect);
        check = self.check_http.clone().into_iter().fold(check, Check::http);
        check = self.check_command.clone().into_iter().fold(check, Check::command);
        if let Some(name) = &self.work_metric {
            check = check.work_metric(name, self.work_metric_url.clone());
        }
        if self.check_tcp { check.tcp() } else { check }
    }
}

/// How long a server behind another balancer goes on admitting once it is unready.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Moving connections")]
pub(super) struct DrainDelay {
    /// How long a balancer that goes by /readyz takes to notice a drain [default: three periods of its probes and 2s, if it probes]
    #[arg(long, env = "ZKLB_DRAIN_DELAY", value_name = "TIME")]
    #[arg(value_parser = values::time_in(Duration::ZERO..=Duration::from_hours(1)))]
    pub(super) drain_delay: Option<Duration>,
}
