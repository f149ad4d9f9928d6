//! Spreading the clients that have waited out an outage over all the servers that come back.
//!
//! Servers return one after another, and least connections would give every waiting client to the first. So each
//! waiting search draws a ticket, and each server that returns releases its share of the tickets. The rest are released
//! when no further server has returned for a while.

use std::time::{Duration, Instant};

/// A shorter time with no server is no outage: under a large wave, all servers can seem late for a moment.
const SHORTEST_OUTAGE: Duration = Duration::from_millis(250);
/// How long the next server is waited for. It covers a health check's default interval, and the way through ZooKeeper.
const WAIT_FOR_NEXT: Duration = Duration::from_secs(2);
const LONGEST_RECOVERY: Duration = Duration::from_secs(5);
/// A server that left this long before an outage began is not expected back.
const EXPECTED_FOR: Duration = Duration::from_secs(60);
/// The number of searches that need not wait after an outage. So few cannot unbalance a fleet.
const FREE_TICKETS: u32 = 8;

/// A search's place among those that wait for servers to return.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ticket(Option<u32>);

/// How many servers there are at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Census {
    pub(crate) healthy: u32,
    /// The healthy servers, and those that are listed though they fail.
    pub(crate) listed: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Recovery {
    census: Census,
    /// The most servers that have lately been healthy together, and when they last were.
    peak: Option<(u32, Instant)>,
    outage_since: Option<Instant>,
    returns: Option<Returns>,
}

/// The servers' return from one outage.
#[derive(Debug)]
struct Returns {
    first_at: Instant,
    latest_at: Instant,
    tickets: u32,
}

impl Recovery {
    pub(crate) fn observe(&mut self, census: Census, now: Instant) {
        let before = std::mem::replace(&mut self.census, census).healthy;
        let (peak, peak_at) = self.peak.get_or_insert((0, now));
        let recent = before.max(census.healthy);
        if before == 0 || recent >= *peak {
            *peak = recent.max(*peak);
            *peak_at = now;
        } else if now >= *peak_at + EXPECTED_FOR {
            *peak = recent;
            *peak_at = now;
        }
        if census.healthy == 0 {
            self.outage_since.get_or_insert(now);
        } else if self.outage_since.take().is_some_and(|since| now >= since + SHORTEST_OUTAGE) {
            self.returns = Some(Returns { first_at: now, latest_at: now, tickets: 0 });
        } else if let Some(returns) = self.returns.as_mut().filter(|_| census.healthy > before) {
            returns.latest_at = now;
        }
        let expected = self.expected();
        self.returns.take_if(|returns| census.healthy >= expected || now >= returns.ends_at());
    }

    /// Whether some servers have returned from an outage, and more are waited for.
    pub(crate) fn is_under_way(&self, now: Instant) -> bool {
        self.returns.as_ref().is_some_and(|returns| now < returns.ends_at())
    }

    /// Whether the search that has `ticket` should wait for another server to return.
    pub(crate) fn holds(&mut self, ticket: &mut Ticket, now: Instant) -> bool {
        let expected = self.expected();
        let Some(returns) = self.returns.as_mut().filter(|it| now < it.ends_at()) else {
            return false;
        };
        let number = *ticket.0.get_or_insert_with(|| {
            returns.tickets = returns.tickets.saturating_add(1);
            returns.tickets
        });
        number > FREE_TICKETS && number % expected.max(1) >= self.census.healthy
    }

    fn expected(&self) -> u32 {
        self.peak.map_or(0, |(peak, _)| peak).max(self.census.listed)
    }
}

impl Returns {
    fn ends_at(&self) -> Instant {
        (self.latest_at + WAIT_FOR_NEXT).min(self.first_at + LONGEST_RECOVERY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 208 searches are released at each step: a time in milliseconds, and the healthy and listed servers.
    fn released(steps: &[(u64, u32, u32)]) -> Vec<usize> {
        let start = Instant::now();
        let mut recovery = Recovery::default();
        let mut tickets = [Ticket::default(); 208];
        let step = |&(at, healthy, listed)| {
            let now = start + Duration::from_millis(at);
            recovery.observe(Census { healthy, listed }, now);
            tickets.iter_mut().map(|ticket| !recovery.holds(ticket, now)).map(usize::from).sum()
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn each_server_that_returns_releases_its_share() {
        let returns = [(0, 0, 4), (1000, 1, 4), (2500, 2, 4), (4000, 3, 4), (4100, 4, 4)];
        assert_eq!(released(&returns)[1..], [58, 108, 158, 208]);
    }

    #[test]
    fn servers_that_have_left_the_list_are_expected_back_unless_they_left_long_before() {
        let outage = |left_at| [(0, 4, 4), (left_at, 1, 1), (90_000, 0, 0), (500_000, 1, 1)];
        assert_eq!([80_000, 10_000].map(|left_at| released(&outage(left_at))[3]), [58, 208]);
    }

    #[test]
    fn nobody_waits_long_for_a_server_that_stays_away_or_at_all_after_a_brief_stall() {
        assert_eq!(released(&[(0, 0, 2), (1000, 1, 2), (3000, 1, 2)])[1..], [108, 208]);
        assert_eq!(released(&[(0, 0, 2), (100, 1, 2)])[1], 208);
    }
}
