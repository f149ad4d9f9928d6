//! What a dashboard remembers, so that a page opened after a failover still shows it. No I/O.
//!
//! Times are milliseconds since the Unix epoch.

use std::collections::{BTreeMap, VecDeque};

use serde::Serialize;
use zklb_registry::State;

use crate::survey::{ServerStatus, ServiceStatus};

const SPAN_MS: u64 = 5 * 60 * 1000;
const SAMPLE_GAP_MS: u64 = 1000;
const MAX_EVENTS: usize = 200;
/// Data older than this is stale, whatever the connection claims.
const FRESH_MS: u64 = 2000;

#[derive(Debug, Serialize)]
struct Sample {
    at: u64,
    /// By service, and then by endpoint.
    connections: BTreeMap<String, BTreeMap<String, u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Change {
    Joined,
    /// Another process has taken over the address.
    Restarted,
    Draining,
    Undrained,
    /// Gone, after draining or with no session.
    Left,
    /// Gone, while it was up and held sessions.
    Lost,
    Elected,
}

#[derive(Debug, Serialize)]
struct Event {
    at: u64,
    service: String,
    endpoint: String,
    change: Change,
    /// The server's last known count.
    connections: u32,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    read_at: Option<u64>,
    services: Vec<ServiceStatus>,
    error: Option<String>,
    samples: VecDeque<Sample>,
    events: VecDeque<Event>,
}

/// What a page lacks.
#[derive(Serialize)]
pub(crate) struct Update<'a> {
    now: u64,
    span_ms: u64,
    read_at: Option<u64>,
    stale: Option<&'a str>,
    services: &'a [ServiceStatus],
    samples: Vec<&'a Sample>,
    events: Vec<&'a Event>,
}

impl History {
    pub(crate) fn record(&mut self, services: Vec<ServiceStatus>, now: u64) {
        // Pages ask for what came after their last read, so reads stay in order if the clock does not.
        let at = self.read_at.map_or(now, |last| now.max(last + 1));
        if self.read_at.is_some() {
            self.events.extend(events(&self.services, &services, at));
            self.events.drain(..self.events.len().saturating_sub(MAX_EVENTS));
        }
        if self.samples.back().is_none_or(|last| at >= last.at + SAMPLE_GAP_MS) {
            self.samples.push_back(Sample::of(&services, at));
            self.samples.retain(|sample| sample.at + SPAN_MS >= at);
        }
        (self.read_at, self.services, self.error) = (Some(at), services, None);
    }

    pub(crate) fn failed(&mut self, error: String) {
        self.error = Some(error);
    }

    /// Why the data is not to be trusted, if it is not.
    pub(crate) fn stale(&self, now: u64) -> Option<&str> {
        let is_fresh = self.read_at.is_some_and(|at| now < at + FRESH_MS);
        (!is_fresh).then(|| self.error.as_deref().unwrap_or("waiting for ZooKeeper"))
    }

    /// For a page whose latest update was read at `after`.
    pub(crate) fn since(&self, after: u64, now: u64) -> Update<'_> {
        Update {
            now,
            span_ms: SPAN_MS,
            read_at: self.read_at,
            stale: self.stale(now),
            services: &self.services,
            samples: self.samples.iter().filter(|sample| sample.at > after).collect(),
            events: self.events.iter().filter(|event| event.at > after).collect(),
        }
    }
}

impl Sample {
    fn of(services: &[ServiceStatus], at: u64) -> Self {
        let count = |server: &ServerStatus| (server.endpoint.clone(), server.connections);
        let counts = |service: &ServiceStatus| {
            (service.service.clone(), service.servers.iter().map(count).collect())
        };
        Self { at, connections: services.iter().map(counts).collect() }
    }
}

/// Each server by its service and endpoint, with whether it leads.
fn index(services: &[ServiceStatus]) -> BTreeMap<(&str, &str), (&ServerStatus, bool)> {
    let servers = services.iter().flat_map(|service| {
        service.servers.iter().map(move |server| {
            let leads = service.leader.as_ref() == Some(&server.endpoint);
            ((service.service.as_str(), server.endpoint.as_str()), (server, leads))
        })
    });
    servers.collect()
}

fn events(before: &[ServiceStatus], after: &[ServiceStatus], at: u64) -> Vec<Event> {
    let (before, after) = (index(before), index(after));
    let gone = before.iter().filter(|(key, _)| !after.contains_key(key)).map(|(key, (old, _))| {
        let was_serving = old.state == State::Up && old.connections > 0;
        (key, *old, if was_serving { Change::Lost } else { Change::Left })
    });
    let changed = after.iter().filter_map(|(key, &(new, leads))| {
        let change = match before.get(key) {
            old if leads && !old.is_some_and(|(_, led)| *led) => Change::Elected,
            None => Change::Joined,
            Some((old, _)) if old.id != new.id => Change::Restarted,
            Some((old, _)) if old.state == new.state => return None,
            Some(_) if new.state == State::Up => Change::Undrained,
            Some(_) => Change::Draining,
        };
        Some((key, new, change))
    });
    let event = |(&(service, endpoint), server, change): (&(&str, &str), &ServerStatus, _)| Event {
        at,
        service: service.into(),
        endpoint: endpoint.into(),
        change,
        connections: server.connections,
    };
    gone.chain(changed).map(event).collect()
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use zklb_registry::Protocol;

    use super::*;

    fn work(servers: &[(&str, u16, State)]) -> Vec<ServiceStatus> {
        let server = |&(id, port, state): &(&str, u16, State)| ServerStatus {
            tls: false,
            program: None,
            is_counted: true,
            traffic: None,
            admin: None,
            id: id.into(),
            address: "a".into(),
            port,
            endpoint: format!("a:{port}"),
            connections: 5,
            max_connections: None,
            weight: NonZeroU32::MIN,
            ramp: 100,
            zone: None,
            state,
            protocol: Protocol::Framed,
        };
        let servers = servers.iter().map(server).collect();
        vec![ServiceStatus { service: "work".into(), servers, ..Default::default() }]
    }

    #[test]
    fn each_change_is_one_event_and_the_first_read_is_none() {
        let (up, draining) = (State::Up, State::Draining);
        let mut history = History::default();
        history.record(work(&[("x", 1, up), ("y", 2, up), ("z", 3, up)]), 10);
        history.record(work(&[("y", 2, draining), ("z2", 3, up), ("w", 4, up)]), 20);
        // The clock has been set back.
        history.record(work(&[("z2", 3, up), ("w", 4, up)]), 5);

        let changes = |after| {
            let events = history.since(after, 0).events.into_iter();
            events.map(|event| (event.endpoint.as_str(), event.change)).collect::<Vec<_>>()
        };
        let (lost, left) = (("a:1", Change::Lost), ("a:2", Change::Left));
        let middle =
            [("a:2", Change::Draining), ("a:3", Change::Restarted), ("a:4", Change::Joined)];
        assert_eq!(changes(0), [&[lost][..], &middle, &[left]].concat());
        assert_eq!(changes(20), [left]);
    }

    #[test]
    fn what_is_kept_is_bounded() {
        let mut history = History::default();
        for tick in 0..4000 {
            history.record(work(&[("x", tick % 2, State::Up)]), u64::from(tick) * 250);
        }
        assert_eq!((history.samples.len(), history.events.len()), (301, MAX_EVENTS));
    }
}
