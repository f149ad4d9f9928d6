//! The services as the page gets them: the loads each time, and the rest only when it has changed.

use std::collections::BTreeMap;

use serde::Serialize;
use zklb_registry::WorkFigure;

use super::shares::shares;
use super::timeline::{Event, Timeline};
use crate::survey::{ServerStatus, ServiceStatus};

/// The part of a service's status that seldom changes: everything but the counts, the traffic, the work and the lag.
#[derive(Debug, PartialEq, Serialize)]
struct Outline {
    #[serde(flatten)]
    status: ServiceStatus,
    missing: Vec<Event>,
}

/// Each service's outline, with the time of its last change.
#[derive(Debug, Default)]
pub(super) struct Outlines(BTreeMap<String, (Outline, u64)>);

#[derive(Serialize)]
pub(super) struct ServiceView<'a> {
    service: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    outline: Option<&'a Outline>,
    /// One for each server of the outline.
    loads: Vec<Load>,
}

/// A server's count, its fair share, its traffic and any work.
#[derive(Serialize)]
struct Load(
    Option<u32>,
    Option<f64>,
    Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")] Option<f64>,
);

impl Outlines {
    pub(super) fn record(&mut self, services: &[ServiceStatus], timeline: &Timeline, at: u64) {
        let outline = |service: &ServiceStatus| {
            let name = &service.service;
            let mut status = service.clone();
            for server in &mut status.servers {
                server.connections = 0;
                server.traffic = None;
                server.work = server.work.map(|work| WorkFigure { rate: None, surplus: 0, ..work });
                server.lag_ms = None;
            }
            let new = Outline { status, missing: timeline.missing_from(name).cloned().collect() };
            let unchanged = self.0.remove(name).filter(|(old, _)| *old == new);
            (name.clone(), unchanged.unwrap_or((new, at)))
        };
        self.0 = services.iter().map(outline).collect();
    }

    pub(super) fn views<'a>(
        &'a self,
        services: &'a [ServiceStatus],
        after: u64,
    ) -> Vec<ServiceView<'a>> {
        let load = |(server, share): (&ServerStatus, Option<f64>)| {
            let share = share.map(|share| (share * 10.0).round() / 10.0);
            Load(
                server.is_counted.then_some(server.connections),
                share,
                server.traffic,
                server.work_rate(),
            )
        };
        let view = |ServiceStatus { service, servers, .. }: &'a ServiceStatus| {
            let changed = self.0.get(service).filter(|(_, since)| *since > after);
            let loads = servers.iter().zip(shares(servers)).map(load).collect();
            ServiceView { service, outline: changed.map(|(outline, _)| outline), loads }
        };
        services.iter().map(view).collect()
    }
}
