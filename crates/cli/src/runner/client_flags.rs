//! The flags that become a client's settings.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use zklb_client::{BreakerMode, Builder, Client, Policy, Servers};
use zklb_registry::settings;

use crate::flags::{OrOff, SettingFlag, parser, zone};

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct ClientFlags {
    /// How long a session stays quiet before it pings; three silent intervals mean death
    #[arg(setting = &settings::HEARTBEAT, value_parser = parser(&settings::HEARTBEAT))]
    heartbeat: Duration,

    /// How long the console, a plain connection, or a request during a failover, waits for a server
    #[arg(setting = &settings::CONNECT_TIMEOUT, value_parser = parser(&settings::CONNECT_TIMEOUT))]
    connect_timeout: Duration,

    /// Keep the list of servers in this file, and start from it if ZooKeeper is down
    #[arg(long, env = "ZKLB_CACHE_FILE", value_name = "FILE")]
    cache_file: Option<PathBuf>,

    #[command(flatten)]
    placement: Placement,

    #[command(flatten)]
    requests: Requests,

    #[command(flatten)]
    breakers: Breakers,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Placement", about = None, long_about = None)]
struct Placement {
    /// least-connections, round-robin, random, response-time or hash
    #[arg(setting = &settings::POLICY, value_parser = parser(&settings::POLICY))]
    policy: Policy,

    /// The most that hash gives a server, as a multiple of its share, such as 1.25
    #[arg(setting = &settings::HASH_BOUND, value_parser = parser(&settings::HASH_BOUND))]
    hash_bound: OrOff<f64>,

    /// Prefer the servers in this zone
    #[arg(long, env = "ZKLB_ZONE", value_parser = zone)]
    zone: Option<String>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Requests", about = None, long_about = None)]
struct Requests {
    /// How long a request may take in all
    #[arg(setting = &settings::TIMEOUT, value_parser = parser(&settings::TIMEOUT))]
    #[arg(env = "ZKLB_REQUEST_TIMEOUT")]
    timeout: OrOff<Duration>,

    /// How often a failed request is sent again, where that is safe
    #[arg(setting = &settings::RETRIES, value_parser = parser(&settings::RETRIES))]
    retries: u32,

    /// Retries as a part of all requests
    #[arg(setting = &settings::RETRY_BUDGET, value_parser = parser(&settings::RETRY_BUDGET))]
    retry_budget: f64,

    /// Retries a second on top of the budget
    #[arg(setting = &settings::RETRY_FLOOR, value_parser = parser(&settings::RETRY_FLOOR))]
    retry_floor: u32,

    /// The most unanswered requests, over all sessions
    #[arg(setting = &settings::MAX_IN_FLIGHT, value_parser = parser(&settings::MAX_IN_FLIGHT))]
    max_in_flight: OrOff<NonZeroU32>,

    /// The most requests that wait for a place in flight; more are rejected
    #[arg(setting = &settings::MAX_QUEUED, value_parser = parser(&settings::MAX_QUEUED))]
    max_queued: u32,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Circuit breakers", about = None, long_about = None)]
struct Breakers {
    /// auto, or closed so that none trips
    #[arg(setting = &settings::BREAKER, value_parser = parser(&settings::BREAKER))]
    breaker: BreakerMode,

    /// The part of a server's calls that must fail for its breaker to open
    #[arg(setting = &settings::BREAKER_THRESHOLD, value_parser = parser(&settings::BREAKER_THRESHOLD))]
    breaker_threshold: f64,

    /// The fewest calls to judge by
    #[arg(setting = &settings::BREAKER_CALLS, value_parser = parser(&settings::BREAKER_CALLS))]
    breaker_calls: NonZeroU32,

    /// How far back calls count
    #[arg(setting = &settings::BREAKER_WINDOW, value_parser = parser(&settings::BREAKER_WINDOW))]
    breaker_window: Duration,

    /// The failed dials or hang-ups in a row that open a breaker too
    #[arg(setting = &settings::BREAKER_DIALS, value_parser = parser(&settings::BREAKER_DIALS))]
    breaker_dials: NonZeroU32,

    /// How long a breaker stays open before a trial
    #[arg(setting = &settings::BREAKER_PAUSE, value_parser = parser(&settings::BREAKER_PAUSE))]
    breaker_pause: Duration,
}

impl ClientFlags {
    pub(super) fn settings(&self, servers: Servers) -> Builder {
        let Self { placement, requests, breakers, .. } = self;
        let client = Client::builder(servers)
            .heartbeat(self.heartbeat)
            .connect_timeout(self.connect_timeout)
            .policy(placement.policy.clone())
            .hash_bound(placement.hash_bound)
            .zone(placement.zone.clone().unwrap_or_default())
            .timeout(requests.timeout)
            .retries(requests.retries)
            .retry_budget(requests.retry_budget)
            .retry_floor(requests.retry_floor)
            .max_in_flight(requests.max_in_flight)
            .max_queued(requests.max_queued)
            .breaker(breakers.breaker)
            .breaker_threshold(breakers.breaker_threshold)
            .breaker_calls(breakers.breaker_calls.get())
            .breaker_window(breakers.breaker_window)
            .breaker_dials(breakers.breaker_dials.get())
            .breaker_pause(breakers.breaker_pause);
        self.cache_file.iter().fold(client, |client, path| client.cache_file(path))
    }
}
