//! The flags that become a client's settings.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use zklb_client::{BreakerMode, Builder, Client, Policy, Servers};
use zklb_registry::value::{bound, breaker_mode, or_off, policy, whole};
use zklb_wire::HEARTBEATS;

use crate::flags::{OrOff, percentage, positive, time, time_in, zone};

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct ClientFlags {
    /// How long a session stays quiet before it pings; three silent intervals mean death
    #[arg(long, env = "ZKLB_HEARTBEAT", value_name = "TIME", default_value = "2s")]
    #[arg(value_parser = time_in(HEARTBEATS))]
    heartbeat: Duration,

    /// How long the console, a plain connection, or a request during a failover, waits for a server
    #[arg(long, env = "ZKLB_CONNECT_TIMEOUT", value_name = "TIME", default_value = "10s", value_parser = time)]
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
    #[arg(long, env = "ZKLB_POLICY", value_name = "NAME", default_value = "least-connections")]
    #[arg(value_parser = policy)]
    policy: Policy,

    /// The most that hash gives a server, as a multiple of its share, such as 1.25
    #[arg(long, env = "ZKLB_HASH_BOUND", value_name = "FACTOR", default_value = "off")]
    #[arg(value_parser = or_off(bound))]
    hash_bound: OrOff<f64>,

    /// Prefer the servers in this zone
    #[arg(long, env = "ZKLB_ZONE", value_parser = zone)]
    zone: Option<String>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Requests", about = None, long_about = None)]
struct Requests {
    /// How long a request may take in all
    #[arg(long, env = "ZKLB_TIMEOUT", value_name = "TIME", default_value = "off", value_parser = or_off(time))]
    timeout: OrOff<Duration>,

    /// How often a failed request is sent again, where that is safe
    #[arg(long, env = "ZKLB_RETRIES", value_name = "N", default_value = "2", value_parser = whole)]
    retries: u32,

    /// Retries as a part of all requests
    #[arg(long, env = "ZKLB_RETRY_BUDGET", value_name = "PERCENT", default_value = "20%", value_parser = percentage)]
    retry_budget: f64,

    /// Retries a second on top of the budget
    #[arg(long, env = "ZKLB_RETRY_FLOOR", value_name = "N", default_value = "10", value_parser = whole)]
    retry_floor: u32,

    /// The most unanswered requests, over all sessions
    #[arg(long, env = "ZKLB_MAX_IN_FLIGHT", value_name = "N", default_value = "off")]
    #[arg(value_parser = or_off(positive))]
    max_in_flight: OrOff<NonZeroU32>,

    /// The most requests that wait for a place in flight; more are rejected
    #[arg(long, env = "ZKLB_MAX_QUEUED", value_name = "N", default_value = "0", value_parser = whole)]
    max_queued: u32,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Circuit breakers", about = None, long_about = None)]
struct Breakers {
    /// auto, or closed so that none trips
    #[arg(long, env = "ZKLB_BREAKER", value_name = "MODE", default_value = "auto", value_parser = breaker_mode)]
    breaker: BreakerMode,

    /// The part of a server's calls that must fail for its breaker to open
    #[arg(long, env = "ZKLB_BREAKER_THRESHOLD", value_name = "PERCENT", default_value = "50%")]
    #[arg(value_parser = percentage)]
    breaker_threshold: f64,

    /// The fewest calls to judge by
    #[arg(long, env = "ZKLB_BREAKER_CALLS", value_name = "N", default_value = "20", value_parser = positive)]
    breaker_calls: NonZeroU32,

    /// How far back calls count
    #[arg(long, env = "ZKLB_BREAKER_WINDOW", value_name = "TIME", default_value = "10s", value_parser = time)]
    breaker_window: Duration,

    /// The failed dials in a row that open a breaker too
    #[arg(long, env = "ZKLB_BREAKER_DIALS", value_name = "N", default_value = "3", value_parser = positive)]
    breaker_dials: NonZeroU32,

    /// How long a breaker stays open before a trial
    #[arg(long, env = "ZKLB_BREAKER_PAUSE", value_name = "TIME", default_value = "5s", value_parser = time)]
    breaker_pause: Duration,
}

impl ClientFlags {
    pub(super) fn settings(self, servers: Servers) -> Builder {
        let Self { placement, requests, breakers, .. } = self;
        let client = Client::builder(servers)
            .heartbeat(self.heartbeat)
            .connect_timeout(self.connect_timeout)
            .policy(placement.policy)
            .hash_bound(placement.hash_bound)
            .zone(placement.zone.unwrap_or_default())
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
        self.cache_file.into_iter().fold(client, |client, path| client.cache_file(path))
    }
}
