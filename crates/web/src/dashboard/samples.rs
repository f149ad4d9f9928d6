//! The servers' counts over the last few minutes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use crate::survey::ServiceStatus;

pub(super) const SPAN_MS: u64 = 5 * 60 * 1000;
const GAP_MS: u64 = 1000;
/// The most lines in a chart. More cannot be told apart.
const MAX_LINES: usize = 12;

#[derive(Debug, Default)]
pub(super) struct Samples(VecDeque<Sample>);

#[derive(Debug)]
struct Sample {
    at: u64,
    /// The counts of each service, by its name.
    connections: BTreeMap<String, Counts>,
}

/// The known counts of one service.
#[derive(Debug)]
struct Counts {
    /// The servers that `counts` belong to. The list is shared with the previous sample if it has not changed.
    endpoints: Arc<[String]>,
    counts: Vec<u32>,
}

impl Samples {
    pub(super) fn record(&mut self, services: &[ServiceStatus], at: u64) {
        let last = self.0.back();
        if last.is_some_and(|last| at < last.at + GAP_MS) {
            return;
        }
        let counts = |service: &ServiceStatus| {
            let earlier = last.and_then(|last| last.connections.get(&service.service));
            (service.service.clone(), Counts::of(service, earlier))
        };
        self.0.push_back(Sample { at, connections: services.iter().map(counts).collect() });
        self.0.retain(|sample| sample.at + SPAN_MS >= at);
    }

    /// The lines of one service's chart by their names, each a list of times and counts.
    pub(super) fn chart(&self, service: &str, after: u64) -> BTreeMap<&str, Vec<(u64, u32)>> {
        let mut lines = BTreeMap::<_, Vec<_>>::new();
        for Sample { at, connections } in self.0.iter().filter(|sample| sample.at > after) {
            for (name, count) in connections.get(service).into_iter().flat_map(Counts::charted) {
                lines.entry(name).or_default().push((*at, count));
            }
        }
        lines
    }
}

impl Counts {
    fn of(service: &ServiceStatus, earlier: Option<&Self>) -> Self {
        let counted = || service.servers.iter().filter(|server| server.is_counted);
        let endpoints = || counted().map(|server| &server.endpoint);
        let endpoints = match earlier {
            Some(earlier) if earlier.endpoints.iter().eq(endpoints()) => earlier.endpoints.clone(),
            _ => endpoints().cloned().collect(),
        };
        Self { endpoints, counts: counted().map(|server| server.connections).collect() }
    }

    fn by_endpoint(&self) -> impl Iterator<Item = (&str, u32)> {
        self.endpoints.iter().map(String::as_str).zip(self.counts.iter().copied())
    }

    /// Each server's count or, if there are too many servers, the highest, the median and the lowest.
    fn charted(&self) -> Vec<(&str, u32)> {
        let mut sorted = self.counts.clone();
        sorted.sort_unstable();
        match sorted[..] {
            [fewest, .., most] if sorted.len() > MAX_LINES => {
                vec![("most", most), ("median", sorted[sorted.len() / 2]), ("fewest", fewest)]
            }
            _ => self.by_endpoint().collect(),
        }
    }
}
