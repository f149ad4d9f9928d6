//! What can be set while a service runs.

use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use zklb_balance::{BreakerMode, Policy};

use crate::settings_error::SettingsError;
use crate::text::excerpt;
use crate::value::{
    BadValue, bound, breaker_mode, or_off, pace, percentage, policy, positive, switch, time,
    time_in, weight, whole,
};

/// The live settings of one process. Each that is there overrules the flag of its name. An inner `None`
/// is "off".
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Key::ALL` describes each")]
pub struct Settings {
    pub weight: Option<NonZeroU32>,
    pub max_connections: Option<NonZeroU32>,
    pub max_requests: Option<Option<NonZeroU32>>,
    pub rebalance: Option<bool>,
    pub rebalance_rate: Option<f64>,
    pub rebalance_tolerance: Option<f64>,
    pub drain_timeout: Option<Duration>,
    pub hello_timeout: Option<Duration>,
    pub heartbeat: Option<Duration>,
    pub connect_timeout: Option<Duration>,
    pub policy: Option<Policy>,
    pub hash_bound: Option<Option<f64>>,
    pub timeout: Option<Option<Duration>>,
    pub retries: Option<u32>,
    pub retry_budget: Option<f64>,
    pub retry_floor: Option<u32>,
    pub max_in_flight: Option<Option<NonZeroU32>>,
    pub max_queued: Option<u32>,
    pub breaker: Option<BreakerMode>,
    pub breaker_threshold: Option<f64>,
    pub breaker_calls: Option<NonZeroU32>,
    pub breaker_window: Option<Duration>,
    pub breaker_dials: Option<NonZeroU32>,
    pub breaker_pause: Option<Duration>,
}

/// Where in the document a key makes sense.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// It is relative, so one value for all servers would only erase their flags.
    OneServer,
    Servers,
    Clients,
}

/// The name of a setting.
#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub(crate) name: &'static str,
    about: &'static str,
    pub(crate) scope: Scope,
    pub(crate) read: fn(&mut Settings, &str) -> Result<(), BadValue>,
}

impl Key {
    /// Every key that this release knows.
    pub const ALL: &[Self] = &[
        Self {
            name: "weight",
            about: "One server's capacity relative to the others",
            scope: Scope::OneServer,
            read: |to, text| put(&mut to.weight, weight(text)),
        },
        Self {
            name: "max-connections",
            about: "A server's cap on sessions",
            scope: Scope::Servers,
            read: |to, text| put(&mut to.max_connections, positive(text)),
        },
        Self {
            name: "max-requests",
            about: "The most requests that a server runs at once, or off",
            scope: Scope::Servers,
            read: |to, text| put(&mut to.max_requests, or_off(positive)(text)),
        },
        Self {
            name: "rebalance",
            about: "Whether a server sheds what is over its share: on or off",
            scope: Scope::Servers,
            read: |to, text| put(&mut to.rebalance, switch(text)),
        },
        Self {
            name: "rebalance-rate",
            about: "The most sessions that a server moves in a second",
            scope: Scope::Servers,
            read: |to, text| put(&mut to.rebalance_rate, pace(text)),
        },
        Self {
            name: "rebalance-tolerance",
            about: "The gap between loads that moves nothing, such as 1%",
            scope: Scope::Servers,
            read: |to, text| put(&mut to.rebalance_tolerance, percentage(text)),
        },
        Self {
            name: "drain-timeout",
            about: "How long a server may take to stop",
            scope: Scope::Servers,
            read: |to, text| put(&mut to.drain_timeout, time(text)),
        },
        Self {
            name: "hello-timeout",
            about: "How long a new connection has to shake hands",
            scope: Scope::Servers,
            read: |to, text| put(&mut to.hello_timeout, time(text)),
        },
        Self {
            name: "heartbeat",
            about: "How long a client's new connections stay quiet before they ping",
            scope: Scope::Clients,
            read: |to, text| {
                let range = Duration::from_millis(10)..=Duration::from_secs(300);
                put(&mut to.heartbeat, time_in(range)(text))
            },
        },
        Self {
            name: "connect-timeout",
            about: "How long a client waits for a server",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.connect_timeout, time(text)),
        },
        Self {
            name: "policy",
            about: "Where clients place sessions, such as round-robin or hash",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.policy, policy(text)),
        },
        Self {
            name: "hash-bound",
            about: "The most that hash gives a server, as a multiple of its share, or off",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.hash_bound, or_off(bound)(text)),
        },
        Self {
            name: "timeout",
            about: "How long a client waits for a reply, or off",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.timeout, or_off(time)(text)),
        },
        Self {
            name: "retries",
            about: "How often a failed request is sent again, where that is safe",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.retries, whole(text)),
        },
        Self {
            name: "retry-budget",
            about: "Retries as a part of a client's requests, such as 20%",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.retry_budget, percentage(text)),
        },
        Self {
            name: "retry-floor",
            about: "Retries a second on top of the budget",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.retry_floor, whole(text)),
        },
        Self {
            name: "max-in-flight",
            about: "The most unanswered requests of a client, or off",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.max_in_flight, or_off(positive)(text)),
        },
        Self {
            name: "max-queued",
            about: "The most requests that wait for a place in flight",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.max_queued, whole(text)),
        },
        Self {
            name: "breaker",
            about: "The clients' breaker for a server: auto, open or closed",
            scope: Scope::Servers,
            read: |to, text| put(&mut to.breaker, breaker_mode(text)),
        },
        Self {
            name: "breaker-threshold",
            about: "The part of its calls that must fail for a breaker to open",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.breaker_threshold, percentage(text)),
        },
        Self {
            name: "breaker-calls",
            about: "The fewest calls that a breaker judges by",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.breaker_calls, positive(text)),
        },
        Self {
            name: "breaker-window",
            about: "How far back a breaker counts calls",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.breaker_window, time(text)),
        },
        Self {
            name: "breaker-dials",
            about: "The failed dials in a row that open a breaker",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.breaker_dials, positive(text)),
        },
        Self {
            name: "breaker-pause",
            about: "How long a breaker stays open before a trial",
            scope: Scope::Clients,
            read: |to, text| put(&mut to.breaker_pause, time(text)),
        },
    ];

    /// As it is written.
    pub fn name(self) -> &'static str {
        self.name
    }

    /// What it means, in a line.
    pub fn about(self) -> &'static str {
        self.about
    }
}

fn put<T>(field: &mut Option<T>, value: Result<T, BadValue>) -> Result<(), BadValue> {
    value.map(|value| *field = Some(value))
}

/// Takes `max_connections` and `MAX_CONNECTIONS` too, as records and variables write it.
impl FromStr for Key {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        let name = text.trim().to_lowercase().replace('_', "-");
        let key = Self::ALL.iter().find(|key| key.name == name);
        key.copied().ok_or_else(|| SettingsError::UnknownKey(excerpt(text)))
    }
}
