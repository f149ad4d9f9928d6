//! What can be set while a service runs.

use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use crate::document::SettingsError;
use crate::value::{BadValue, pace, percentage, positive, switch, time, time_in};

/// The live settings of one process. Each that is there overrules the flag of its name.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`Key::ALL` describes each")]
pub struct Settings {
    pub weight: Option<NonZeroU32>,
    pub max_connections: Option<NonZeroU32>,
    pub rebalance: Option<bool>,
    pub rebalance_rate: Option<f64>,
    pub rebalance_tolerance: Option<f64>,
    pub drain_timeout: Option<Duration>,
    pub hello_timeout: Option<Duration>,
    pub heartbeat: Option<Duration>,
    pub connect_timeout: Option<Duration>,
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
            read: |to, text| put(&mut to.weight, positive(text)),
        },
        Self {
            name: "max-connections",
            about: "A server's cap on sessions",
            scope: Scope::Servers,
            read: |to, text| put(&mut to.max_connections, positive(text)),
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

/// As much of somebody's text as an error needs.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(60).collect()
}
