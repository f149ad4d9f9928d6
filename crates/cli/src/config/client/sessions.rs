//! The configuration of a client of framed sessions: `client-runner` as a console, or with `--sessions`.

use std::convert::identity;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Context;
use clap::builder::BoolishValueParser;
use parking_lot::Mutex;
use zklb_client::{Builder, Client, ClientTls};
use zklb_log::warn;
use zklb_registry::settings;
use zklb_wire::MAX_CREDENTIALS;

use super::settings::{ClientSettings, LoadedClient};
use crate::config::error::ConfigError;
use crate::config::role::{Role, flags_of};
use crate::config::secret::read_secret;
use crate::config::shared::{AdminPort, Output};
use crate::config::sources::Sources;
use crate::config::values::{OrOff, SettingFlag, parser, positive, time};
use crate::config::zookeeper::ZooKeeperConfig;

pub(crate) static SESSION_CLIENT: Role = Role {
    name: "session client",
    selector: None,
    flags: LazyLock::new(flags_of::<SessionClientConfig>),
};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Holding sessions")]
pub(crate) struct SessionClientConfig {
    /// Hold this many sessions, send requests on them, and report [default: a console]
    #[arg(long, env = "ZKLB_SESSIONS", value_name = "N", value_parser = sessions)]
    pub(crate) sessions: Option<u32>,

    /// Requests per second on each session; 0 sends none
    #[arg(long, env = "ZKLB_RATE", value_name = "N", default_value = "1", value_parser = rate)]
    pub(crate) rate: f64,

    /// Stop the sessions after this long [default: at a signal]
    #[arg(long, env = "ZKLB_DURATION", value_name = "TIME", value_parser = time)]
    pub(crate) duration: Option<Duration>,

    #[command(flatten)]
    pub(crate) output: Output,

    /// Every session's key, for servers that own keys or for --policy hash [default: its number, or random]
    #[arg(long, env = "ZKLB_KEY", value_name = "TEXT")]
    pub(crate) key: Option<String>,

    /// Log in with the content of this file, such as a token; it is read again for each server
    #[arg(long, env = "ZKLB_CREDENTIALS_FILE", value_name = "FILE")]
    credentials_file: Option<PathBuf>,

    /// Send the credentials to another machine even without TLS
    #[arg(long, env = "ZKLB_CLEARTEXT_CREDENTIALS", value_parser = BoolishValueParser::new())]
    cleartext_credentials: bool,

    /// The reply to use when a request fails
    #[arg(long, env = "ZKLB_FALLBACK", value_name = "TEXT")]
    pub(crate) fallback: Option<String>,

    /// The console's lines are safe to run twice, so retry them
    #[arg(long, env = "ZKLB_IDEMPOTENT", value_parser = BoolishValueParser::new())]
    pub(crate) idempotent: bool,

    /// Let no request run twice, not even the filler of --sessions
    #[arg(long, env = "ZKLB_NO_RETRY", value_parser = BoolishValueParser::new())]
    no_retry: bool,

    #[command(flatten)]
    requests: Requests,

    #[command(flatten)]
    breakers: FailureRate,

    #[command(flatten)]
    client: ClientSettings,

    #[command(flatten)]
    pub(crate) admin: AdminPort,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Requests")]
struct Requests {
    /// How long a request may take in all
    #[arg(setting = &settings::TIMEOUT, value_parser = parser(&settings::TIMEOUT))]
    #[arg(env = "ZKLB_REQUEST_TIMEOUT")]
    timeout: OrOff<Duration>,

    /// How often a failed request is resent, where that is safe
    #[arg(setting = &settings::RETRIES, value_parser = parser(&settings::RETRIES))]
    retries: u32,

    /// The most retries, as a share of all requests
    #[arg(setting = &settings::RETRY_BUDGET, value_parser = parser(&settings::RETRY_BUDGET))]
    retry_budget: f64,

    /// Retries per second on top of the budget
    #[arg(setting = &settings::RETRY_FLOOR, value_parser = parser(&settings::RETRY_FLOOR))]
    retry_floor: u32,

    /// The most unanswered requests, over all sessions
    #[arg(setting = &settings::MAX_IN_FLIGHT, value_parser = parser(&settings::MAX_IN_FLIGHT))]
    max_in_flight: OrOff<NonZeroU32>,

    /// The most requests that wait behind --max-in-flight; more are rejected
    #[arg(setting = &settings::MAX_QUEUED, value_parser = parser(&settings::MAX_QUEUED))]
    max_queued: u32,
}

/// When failed requests open a breaker. A listener sees no requests, so it lacks these settings.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Circuit breakers")]
struct FailureRate {
    /// The share of failed calls that opens a server's breaker
    #[arg(setting = &settings::BREAKER_THRESHOLD, value_parser = parser(&settings::BREAKER_THRESHOLD))]
    breaker_threshold: f64,

    /// The fewest calls to compute that share from
    #[arg(setting = &settings::BREAKER_CALLS, value_parser = parser(&settings::BREAKER_CALLS))]
    breaker_calls: NonZeroU32,

    /// How far back calls are counted
    #[arg(setting = &settings::BREAKER_WINDOW, value_parser = parser(&settings::BREAKER_WINDOW))]
    breaker_window: Duration,
}

fn sessions(text: &str) -> anyhow::Result<u32> {
    let sessions = positive(text).ok().map(NonZeroU32::get).filter(|n| *n <= 1_000_000);
    sessions.context("write a whole number from 1 to 1000000")
}

fn rate(text: &str) -> anyhow::Result<f64> {
    let rate = text.trim().parse().ok().filter(|rate| *rate == 0.0 || (1e-6..=1e6).contains(rate));
    rate.context("write 0, or a number from 0.000001 to 1000000")
}

impl SessionClientConfig {
    pub(super) fn read(sources: &Sources) -> Result<Self, ConfigError> {
        let mut config: Self = sources.fill()?;
        let is_console = config.sessions.is_none();
        sources.refuse_if(is_console, &["rate", "duration", "json"], "needs --sessions")?;
        sources.refuse_if(
            config.credentials_file.is_none(),
            &["cleartext-credentials"],
            "needs --credentials-file",
        )?;
        sources.forbid_both("idempotent", "no-retry")?;
        // A line of the console may be a payment, so it runs twice only by consent. `--sessions` sends mere filler.
        config.idempotent = sources.is_explicit("idempotent")
            || !config.no_retry && (config.idempotent || !is_console);
        config.client.choose_source(sources);
        Ok(config)
    }

    /// Makes the client's builder. Also returns its TLS settings, by which the caller can reload their files.
    pub(crate) fn builder(&self) -> Result<(Builder, Option<ClientTls>), ConfigError> {
        let LoadedClient { builder, tls, .. } = self.client.load(&identity)?;
        let builder = builder
            .timeout(self.requests.timeout)
            .retries(self.requests.retries)
            .retry_budget(self.requests.retry_budget)
            .retry_floor(self.requests.retry_floor)
            .max_in_flight(self.requests.max_in_flight)
            .max_queued(self.requests.max_queued)
            .breaker_threshold(self.breakers.breaker_threshold)
            .breaker_calls(self.breakers.breaker_calls.get())
            .breaker_window(self.breakers.breaker_window);
        Ok((builder, tls))
    }

    /// Gives `client` any credentials. If their file can no longer be read, the last ones are used.
    pub(crate) fn log_in(&self, client: Client) -> Result<Client, ConfigError> {
        let Some(path) = self.credentials_file.clone() else { return Ok(client) };
        let read = move || {
            let text = read_secret("credentials-file", &path, MAX_CREDENTIALS)?;
            Ok::<_, ConfigError>(
                text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned(),
            )
        };
        let last = Mutex::new(read()?);
        let current = move || {
            let mut last = last.lock();
            match read() {
                Ok(fresh) => *last = fresh,
                Err(error) => warn!("{}; using what it last held", anyhow::Error::from(error)),
            }
            last.clone()
        };
        Ok(match self.cleartext_credentials {
            true => client.with_cleartext_credentials(current),
            false => client.with_credentials(current),
        })
    }

    pub(crate) fn zookeeper(&self) -> &ZooKeeperConfig {
        self.client.zookeeper()
    }
}
