//! What a dashboard remembers, so that a page opened after a failover still shows it. No I/O.
//!
//! Times are milliseconds since the Unix epoch.

use serde::Serialize;

use super::pace::Pace;
use super::samples::{SPAN_MS, Samples};
use super::targets::Targets;
use super::timeline::{Event, Timeline};
use super::view::{Outlines, ServiceView};
use crate::survey::ServiceStatus;

#[derive(Debug, Default)]
pub(super) struct History {
    pub(super) read_at: Option<u64>,
    /// In order of name.
    pub(super) services: Vec<ServiceStatus>,
    pub(super) pace: Pace,
    pub(super) samples: Samples,
    pub(super) timeline: Timeline,
    pub(super) targets: Targets,
    outlines: Outlines,
    error: Option<String>,
}

/// What the page polls for: the fleet now, and the events since an earlier read.
#[derive(Serialize)]
pub(super) struct Update<'a> {
    now: u64,
    span_ms: u64,
    period_ms: u128,
    read_at: Option<u64>,
    stale: Option<&'a str>,
    services: Vec<ServiceView<'a>>,
    events: Vec<&'a Event>,
}

impl History {
    pub(super) fn record(&mut self, mut services: Vec<ServiceStatus>, now: u64) {
        // Pages ask for what came after their last read, so the times of reads must increase even if the clock is set
        // back.
        let at = self.read_at.map_or(now, |last| now.max(last + 1));
        if self.read_at.is_some() {
            self.timeline.record(&self.services, &services, self.pace.sees_every_drain(), at);
        }
        // ZooKeeper deletes a folder of Curator's once it is empty, which must not hide the loss of its servers.
        for name in self.timeline.services_with_missing_servers() {
            if let Err(place) = services.binary_search_by(|it| it.service.as_str().cmp(name)) {
                services
                    .insert(place, ServiceStatus { service: name.into(), ..Default::default() });
            }
        }
        self.samples.record(&services, at);
        self.targets.record(&services, at);
        self.outlines.record(&services, &self.timeline, at);
        self.pace = Pace::for_fleet(&services);
        self.read_at = Some(at);
        self.services = services;
        self.error = None;
    }

    pub(super) fn failed(&mut self, error: String) {
        self.error = Some(error);
    }

    /// Fails with the reason if the data is too old to be trusted, whatever the connection claims.
    pub(super) fn fresh(&self, now: u64) -> Result<(), &str> {
        match self.read_at {
            Some(at) if now < at + self.pace.fresh_for().as_millis() as u64 => Ok(()),
            _ => Err(self.error.as_deref().unwrap_or("waiting for ZooKeeper")),
        }
    }

    /// What a page lacks if it has seen the read at `after`.
    pub(super) fn view(&self, after: u64, now: u64) -> Update<'_> {
        Update {
            now,
            span_ms: SPAN_MS,
            period_ms: self.pace.period().as_millis(),
            read_at: self.read_at,
            stale: self.fresh(now).err(),
            services: self.outlines.views(&self.services, after),
            events: self.timeline.since(after).collect(),
        }
    }
}
