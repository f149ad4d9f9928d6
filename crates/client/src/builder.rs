//! A client's settings.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use zklb_balance::{BreakerMode, Policy};
use zklb_log::warn;
use zklb_net::tls::ClientTls;
use zklb_registry::settings::ClientSettings;
use zklb_registry::settings::value::{BOUNDS, YEAR};
use zklb_registry::{Address, ListenerPorts, Service};
use zklb_wire::HEARTBEATS;

/// Where a client finds its servers. Made from a [`Service`] or a `Vec` of [`Address`]es.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Servers {
    /// The servers that are registered in ZooKeeper.
    Registered(Service),
    /// The servers in this list, with no ZooKeeper at all.
    Fixed(Vec<Address>),
}

impl From<Service> for Servers {
    fn from(service: Service) -> Self {
        Self::Registered(service)
    }
}

impl From<Vec<Address>> for Servers {
    fn from(addresses: Vec<Address>) -> Self {
        Self::Fixed(addresses)
    }
}

/// The settings of a [`Client`](crate::Client) or a [`Connector`](crate::Connector). The service's live settings overrule all but TLS, the zone and the
/// cache file.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) servers: Servers,
    pub(crate) tls: Option<ClientTls>,
    pub(crate) zone: Option<String>,
    pub(crate) cache_file: Option<PathBuf>,
    pub(crate) ports: ListenerPorts,
    pub(crate) settings: ClientSettings,
}

impl Builder {
    pub(crate) fn new(servers: Servers) -> Self {
        Self {
            servers,
            tls: None,
            zone: None,
            cache_file: None,
            ports: ListenerPorts::default(),
            settings: ClientSettings::default(),
        }
    }

    /// Names each setting that does nothing beside the others. Such a setting is no error, since a live setting may yet give it
    /// an effect, and one builder may serve both a client and a connector.
    pub(crate) fn warn_of_idle_settings(&self, sees_requests: bool) {
        let own = &self.settings;
        let default = ClientSettings::default();
        if own.hash_bound.is_some() && own.policy != Policy::Hash {
            warn!("hash-bound has no effect unless the policy is hash");
        }
        if own.max_queued > 0 && own.max_in_flight.is_none() {
            warn!("max-queued has no effect unless max-in-flight is set");
        }
        let changes_retry_budget =
            own.retry_budget != default.retry_budget || own.retry_floor != default.retry_floor;
        if changes_retry_budget && own.retries == 0 {
            warn!("retry-budget and retry-floor have no effect while retries is 0");
        }
        let judges_calls = own.breaker_threshold != default.breaker_threshold
            || own.breaker_calls != default.breaker_calls
            || own.breaker_window != default.breaker_window;
        let tunes_breaker = judges_calls
            || own.breaker_dials != default.breaker_dials
            || own.breaker_pause != default.breaker_pause;
        if tunes_breaker && own.breaker != BreakerMode::Auto {
            warn!("the settings of breakers have no effect unless breaker is auto");
        }
        let is_of_requests = judges_calls
            || changes_retry_budget
            || own.retries != default.retries
            || own.timeout.is_some()
            || own.max_in_flight.is_some();
        if is_of_requests && !sees_requests {
            warn!(
                "a connector sees no requests, so a timeout, retries, a bulkhead and a breaker's limits on calls \
                 have no effect"
            );
        }
    }

    /// Has a connector publish where operators can reach the admin endpoints that the application serves on `address`.
    /// `zklb status` and the dashboard show that. The connector binds nothing itself.
    pub fn admin(mut self, address: Option<SocketAddr>) -> Self {
        self.ports.admin = address;
        self
    }

    /// Speaks only TLS, and passes over the servers that are listed without it. Keep a clone to
    /// [reload](ClientTls::reload).
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: impl Into<Option<ClientTls>>) -> Self {
        self.tls = tls.into();
        self
    }

    /// How long a session stays quiet before it pings, from 10 ms to 5 min. Either side takes three
    /// silent intervals as death. The default is 2 s.
    pub fn heartbeat(mut self, interval: Duration) -> Self {
        let interval = interval.clamp(*HEARTBEATS.start(), *HEARTBEATS.end());
        self.settings.heartbeat = Duration::from_millis(interval.as_millis() as u64);
        self
    }

    /// How long `connect` looks for a server, and how long calls wait for one during a failover.
    /// The default is 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// Keeps the list of servers in a file, from which the client starts if ZooKeeper is down or has yet to answer.
    pub fn cache_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.cache_file = Some(path.into());
        self
    }

    /// Where sessions go. The default is least connections.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.settings.policy = policy;
        self
    }

    /// Under [`Policy::Hash`], passes over a server that has this multiple of its share, from 1 up.
    /// Clients then no longer agree on every key. The default is no bound.
    pub fn hash_bound(mut self, factor: impl Into<Option<f64>>) -> Self {
        self.settings.hash_bound = factor.into().map(|factor| factor.max(*BOUNDS.start()));
        self
    }

    /// Prefers the servers in `zone`. Sessions spill over to others while those are full or failing,
    /// and then come back.
    pub fn zone(mut self, zone: impl Into<String>) -> Self {
        self.zone = Some(zone.into()).filter(|zone| !zone.is_empty());
        self
    }

    /// How long a request may take in all, waiting and retries included. The default is no limit.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.settings.timeout = timeout.into();
        self
    }

    /// How often a request is sent again after an overloaded server has shed it or, if it is
    /// idempotent, after its handler has failed. The default is 2. Failovers do not count.
    pub fn retries(mut self, retries: u32) -> Self {
        self.settings.retries = retries;
        self
    }

    /// Limits retries to this fraction of the client's requests in the last 10 s. The default is 0.2.
    pub fn retry_budget(mut self, fraction: f64) -> Self {
        self.settings.retry_budget = fraction.clamp(0.0, 1.0);
        self
    }

    /// Allows this many retries a second on top of the budget. The default is 10.
    pub fn retry_floor(mut self, per_second: u32) -> Self {
        self.settings.retry_floor = per_second;
        self
    }

    /// The bulkhead: the most unanswered requests over all sessions. The default is no limit.
    pub fn max_in_flight(mut self, limit: impl Into<Option<NonZeroU32>>) -> Self {
        self.settings.max_in_flight = limit.into();
        self
    }

    /// How many requests may wait at a full bulkhead. One more is rejected at once. The default is 0.
    pub fn max_queued(mut self, limit: u32) -> Self {
        self.settings.max_queued = limit;
        self
    }

    /// The mode of every server's breaker. [`BreakerMode::Closed`] does without them.
    pub fn breaker(mut self, mode: BreakerMode) -> Self {
        self.settings.breaker = mode;
        self
    }

    /// The fraction of a server's calls that must fail for its breaker to open. The default is 0.5.
    pub fn breaker_threshold(mut self, fraction: f64) -> Self {
        self.settings.breaker_threshold = fraction;
        self
    }

    /// The fewest calls that a breaker judges by. The default is 20.
    pub fn breaker_calls(mut self, calls: u32) -> Self {
        self.settings.breaker_calls = NonZeroU32::new(calls).unwrap_or(NonZeroU32::MIN);
        self
    }

    /// How far back a breaker counts calls. The default is 10 s.
    pub fn breaker_window(mut self, window: Duration) -> Self {
        self.settings.breaker_window = window.min(YEAR);
        self
    }

    /// The failed dials in a row that open a breaker. The default is 3.
    pub fn breaker_dials(mut self, dials: u32) -> Self {
        self.settings.breaker_dials = NonZeroU32::new(dials).unwrap_or(NonZeroU32::MIN);
        self
    }

    /// How long a breaker stays open before it lets a trial through. The default is 5 s.
    pub fn breaker_pause(mut self, pause: Duration) -> Self {
        self.settings.breaker_pause = pause.min(YEAR);
        self
    }
}
