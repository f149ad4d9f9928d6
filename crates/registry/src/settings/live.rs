//! The settings that can be changed while a service runs.

use std::num::NonZeroU32;
use std::time::Duration;

use zklb_balance::{BreakerMode, BreakerRules, BudgetRules, Policy};
use zklb_wire::HEARTBEATS;

use super::format::{
    Format, PERCENTAGE, POSITIVE, POSITIVE_OR_OFF, Setting, TIME, TIME_OR_OFF, WHOLE, positive,
    show_or_off,
};
use super::key::{Key, Scope};
use super::value::{self, or_off, time_in};

/// What the servers of a service keep level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Balance {
    /// Their numbers of connections.
    Connections,
    /// The work that their connections give them: the time that requests take, or bytes where requests cannot be seen.
    Work,
}

/// Makes of each row a [`Setting`], a [`Key`], a field of [`Settings`], and a field of the struct that the row
/// stands in.
macro_rules! live_settings {
    ($(
        $(#[$attribute:meta])*
        $group:ident {$(
            $setting:ident, $name:literal, $scope:ident, $about:literal,
            $field:ident: $type:ty = $default:expr, $format:expr;
        )*}
    )*) => {
        $($(
            #[doc = $about]
            pub const $setting: Setting<$type> = Setting { name: $name, default: || $default, format: $format };
        )*)*

        /// The live settings of one process. Each that is there overrules the flag of its name. An inner
        /// `None` is "off".
        #[derive(Clone, Debug, Default, PartialEq)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[doc = $about] pub $field: Option<$type>,)*)*
        }

        impl Key {
            /// Every key that this release knows.
            pub const ALL: &[Self] = &[$($(Self {
                name: $name,
                about: $about,
                scope: Scope::$scope,
                read: |to, text| $setting.parse(text).map(|value| to.$field = Some(value)),
            },)*)*];
        }

        $(
            $(#[$attribute])*
            #[non_exhaustive]
            pub struct $group {
                $(#[doc = $about] pub $field: $type,)*
            }

            impl Default for $group {
                fn default() -> Self {
                    Self { $($field: $default,)* }
                }
            }

            impl $group {
                /// These values, but for those that are set in `live`.
                pub fn overruled_by(&self, live: &Settings) -> Self {
                    Self { $($field: Clone::clone(live.$field.as_ref().unwrap_or(&self.$field)),)* }
                }
            }
        )*

        #[test]
        fn each_default_reads_back_from_its_text() {
            $($(assert_eq!($setting.parse(&$setting.default_text()), Ok($default), $name);)*)*
        }
    };
}

live_settings! {
    /// The values in force in a server.
    #[derive(Clone, Copy, Debug, PartialEq)]
    ServerSettings {
        WEIGHT, "weight", OneServer, "One server's capacity relative to the others",
        weight: NonZeroU32 = positive(1), Format { parse: value::weight, ..POSITIVE };

        MAX_CONNECTIONS, "max-connections", Servers, "A server's cap on sessions",
        max_connections: NonZeroU32 = NonZeroU32::MAX, POSITIVE;

        MAX_REQUESTS, "max-requests", Servers, "The most requests that a server runs at once, or off",
        max_requests: Option<NonZeroU32> = None, POSITIVE_OR_OFF;

        BALANCE, "balance", Servers, "What servers keep level: connections or work",
        balance: Balance = Balance::Connections, Format { placeholder: "MEASURE", parse: value::balance, show: hyphenated };

        REBALANCE, "rebalance", Servers, "Whether a server sheds what is over its share: on or off",
        rebalance: bool = true, Format { placeholder: "on|off", parse: value::switch, show: bool::to_string };

        REBALANCE_RATE, "rebalance-rate", Servers, "The most sessions that a server moves in a second",
        rebalance_rate: f64 = 100.0, Format { placeholder: "N", parse: value::pace, show: f64::to_string };

        REBALANCE_TOLERANCE, "rebalance-tolerance", Servers, "The gap between loads that moves nothing, such as 1%",
        rebalance_tolerance: f64 = 0.01, PERCENTAGE;

        DRAIN_TIMEOUT, "drain-timeout", Servers, "How long a server may take to stop",
        drain_timeout: Duration = Duration::from_secs(10), TIME;

        HELLO_TIMEOUT, "hello-timeout", Servers, "How long a new connection has to shake hands",
        hello_timeout: Duration = Duration::from_secs(5), TIME;
    }

    /// The values in force in a client.
    #[derive(Clone, Debug, PartialEq)]
    ClientSettings {
        HEARTBEAT, "heartbeat", Clients, "How long a client's new connections stay quiet before they ping",
        heartbeat: Duration = Duration::from_secs(2), Format { parse: |text| time_in(HEARTBEATS)(text), ..TIME };

        CONNECT_TIMEOUT, "connect-timeout", Clients, "How long a client waits for a server",
        connect_timeout: Duration = Duration::from_secs(10), TIME;

        POLICY, "policy", Clients, "Where clients place sessions, such as round-robin or hash",
        policy: Policy = Policy::default(), Format { placeholder: "NAME", parse: value::policy, show: hyphenated };

        HASH_BOUND, "hash-bound", Clients, "The most that hash gives a server, as a multiple of its share, or off",
        hash_bound: Option<f64> = None, FACTOR_OR_OFF;

        TIMEOUT, "timeout", Clients, "How long a client waits for a reply, or off",
        timeout: Option<Duration> = None, TIME_OR_OFF;

        RETRIES, "retries", Clients, "How often a failed request is sent again, where that is safe",
        retries: u32 = 2, WHOLE;

        RETRY_BUDGET, "retry-budget", Clients, "Retries as a part of a client's requests, such as 20%",
        retry_budget: f64 = BudgetRules::default().share, PERCENTAGE;

        RETRY_FLOOR, "retry-floor", Clients, "Retries a second on top of the budget",
        retry_floor: u32 = BudgetRules::default().floor, WHOLE;

        MAX_IN_FLIGHT, "max-in-flight", Clients, "The most unanswered requests of a client, or off",
        max_in_flight: Option<NonZeroU32> = None, POSITIVE_OR_OFF;

        MAX_QUEUED, "max-queued", Clients, "The most requests that wait for a place in flight",
        max_queued: u32 = 0, WHOLE;

        BREAKER, "breaker", Servers, "The clients' breaker for a server: auto, open or closed",
        breaker: BreakerMode = BreakerMode::Auto, Format { placeholder: "MODE", parse: value::breaker_mode, show: hyphenated };

        BREAKER_THRESHOLD, "breaker-threshold", Clients, "The part of its calls that must fail for a breaker to open",
        breaker_threshold: f64 = BreakerRules::default().threshold, PERCENTAGE;

        BREAKER_CALLS, "breaker-calls", Clients, "The fewest calls that a breaker judges by",
        breaker_calls: NonZeroU32 = positive(BreakerRules::default().calls), POSITIVE;

        BREAKER_WINDOW, "breaker-window", Clients, "How far back a breaker counts calls",
        breaker_window: Duration = BreakerRules::default().window, TIME;

        BREAKER_DIALS, "breaker-dials", Clients, "The failed dials in a row that open a breaker",
        breaker_dials: NonZeroU32 = positive(BreakerRules::default().dials), POSITIVE;

        BREAKER_PAUSE, "breaker-pause", Clients, "How long a breaker stays open before a trial",
        breaker_pause: Duration = BreakerRules::default().pause, TIME;
    }
}

const FACTOR_OR_OFF: Format<Option<f64>> = Format {
    placeholder: "FACTOR",
    parse: |text| or_off(value::bound)(text),
    show: |factor| show_or_off(factor, f64::to_string),
};

/// `least-connections` for the variant `LeastConnections`.
fn hyphenated<T: std::fmt::Debug>(variant: &T) -> String {
    heck::AsKebabCase(format!("{variant:?}")).to_string()
}
