//! What has happened to servers, as told by the differences between reads.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::Serialize;
use zklb_registry::State;

use crate::survey::{ServerStatus, ServiceStatus};

pub(super) const MAX_EVENTS: usize = 200;
/// For how long a server that went without draining is shown, unless it comes back.
pub(super) const MISSING_FOR_MS: u64 = 10 * 60 * 1000;
pub(super) const MAX_MISSING: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Change {
    Joined,
    /// Another process has taken over the address.
    Restarted,
    Draining,
    Undrained,
    /// The server's program has begun to fail its check.
    Down,
    /// The same under a drain, as in a planned restart.
    Stopped,
    /// The server's program passes its check again.
    Recovered,
    /// The server was draining, and its record has gone.
    Left,
    /// The server's record has gone while it was up and held sessions.
    Lost,
    /// The server's record has gone while it was up, but it held no known session, or may have drained between two
    /// reads.
    Gone,
    Elected,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub(super) struct Event {
    at: u64,
    service: String,
    endpoint: String,
    name: String,
    pub(super) change: Change,
    /// The server's last count, if that is known.
    connections: Option<u32>,
    /// Why the program is down.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<String>,
}

#[derive(Debug, Default)]
pub(super) struct Timeline {
    events: VecDeque<Event>,
    /// The last event of each server that is lost or gone and has not come back, oldest first.
    missing: VecDeque<Event>,
}

impl Timeline {
    pub(super) fn record(
        &mut self,
        before: &[ServiceStatus],
        after: &[ServiceStatus],
        sees_every_drain: bool,
        at: u64,
    ) {
        let unreadable = before.iter().chain(after).filter(|service| is_unreadable(service));
        let unreadable = BTreeSet::from_iter(unreadable.map(|service| service.service.as_str()));
        let before = index(before);
        let after = index(after);
        self.missing.retain(|Event { at: since, service, endpoint, .. }| {
            at < since + MISSING_FOR_MS && !after.contains_key(&(service, endpoint))
        });
        for (&(service, endpoint), server, change) in changes(&before, &after, sees_every_drain) {
            if unreadable.contains(service) {
                continue;
            }
            let connections = server.is_counted.then_some(server.connections);
            let event = Event {
                at,
                service: service.into(),
                endpoint: endpoint.into(),
                name: server.name.clone(),
                change,
                connections,
                cause: server.down.as_ref().map(|down| down.cause.clone()),
            };
            if matches!(change, Change::Lost | Change::Gone) {
                self.missing.push_back(event.clone());
            }
            self.events.push_back(event);
        }
        self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
        self.missing.drain(..self.missing.len().saturating_sub(MAX_MISSING));
    }

    pub(super) fn since(&self, after: u64) -> impl Iterator<Item = &Event> {
        self.events.iter().filter(move |event| event.at > after)
    }

    pub(super) fn missing_from(&self, service: &str) -> impl Iterator<Item = &Event> {
        self.missing.iter().filter(move |event| event.service == service)
    }

    pub(super) fn services_with_missing_servers(&self) -> impl Iterator<Item = &str> {
        self.missing.iter().map(|event| event.service.as_str())
    }
}

/// Whether the service may have servers that could not be read.
pub(super) fn is_unreadable(service: &ServiceStatus) -> bool {
    service.error.is_some() && service.servers.is_empty()
}

/// A service and an endpoint.
type Key<'a> = (&'a str, &'a str);
/// Each server, with whether it leads.
type Index<'a> = BTreeMap<Key<'a>, (&'a ServerStatus, bool)>;

fn index(services: &[ServiceStatus]) -> Index<'_> {
    let servers = services.iter().flat_map(|service| {
        service.servers.iter().map(move |server| {
            let leads = service.leader.as_ref() == Some(&server.endpoint);
            ((service.service.as_str(), server.endpoint.as_str()), (server, leads))
        })
    });
    servers.collect()
}

fn changes<'a>(
    before: &'a Index<'a>,
    after: &'a Index<'a>,
    sees_every_drain: bool,
) -> impl Iterator<Item = (&'a Key<'a>, &'a ServerStatus, Change)> {
    let unlisted = before.iter().filter(|(key, _)| !after.contains_key(key));
    let unlisted = unlisted.map(move |(key, &(old, _))| match old.state {
        State::Up if sees_every_drain && old.connections > 0 => (key, old, Change::Lost),
        // A standby has a record only while it is down.
        _ if old.is_draining() || old.down.as_ref().is_some_and(|down| down.standby) => {
            (key, old, Change::Left)
        }
        _ => (key, old, Change::Gone),
    });
    let changed =
        after.iter().filter_map(|(key, &(new, leads))| {
            let change =
                match before.get(key) {
                    old if leads && !old.is_some_and(|(_, led)| *led) => Change::Elected,
                    old if new.state == State::Down
                        && old.is_none_or(|(old, _)| old.state != State::Down) =>
                    {
                        if new.is_draining() { Change::Stopped } else { Change::Down }
                    }
                    None => Change::Joined,
                    Some((old, _)) if old.id != new.id => Change::Restarted,
                    Some((old, _)) if old.state == State::Down && new.state != State::Down => {
                        Change::Recovered
                    }
                    Some((old, _)) if old.is_draining() == new.is_draining() => return None,
                    Some(_) if new.is_draining() => Change::Draining,
                    Some(_) => Change::Undrained,
                };
            Some((key, new, change))
        });
    unlisted.chain(changed)
}
