//! How far the servers of a service are from level.

use zklb_balance::{Count, Member, fair_shares};
use zklb_registry::State;

use crate::survey::ServerStatus;

/// The sessions that each server would have if all were level. A server that drains or has no known count has no share,
/// nor has a database's primary or a replica that lags.
pub(super) fn shares(servers: &[ServerStatus]) -> Vec<Option<f64>> {
    let has_share = |server: &ServerStatus| {
        server.is_counted
            && server.state == State::Up
            && server.role.is_none_or(|it| it == "replica")
    };
    // Servers that are balanced by work are level when their weighted connections are.
    let surplus = |server: &ServerStatus| {
        i64::from(server.weighted_connections()) - i64::from(server.connections)
    };
    let member = |server @ &ServerStatus { weight, ramp, max_connections, .. }: &ServerStatus| {
        let count =
            Count { connections: server.weighted_connections(), weight, ramp, ..Count::default() };
        let cap = max_connections
            .map_or(u32::MAX, |cap| cap.saturating_add_signed(surplus(server) as i32));
        Member { id: 0, count, cap, work: None }
    };
    let members = Vec::from_iter(servers.iter().filter(|server| has_share(server)).map(member));
    let mut shares = fair_shares(&members);
    let share = |server| {
        Some((has_share(server).then(|| shares.next())?? - surplus(server) as f64).max(0.0))
    };
    servers.iter().map(share).collect()
}

/// The largest gap between a server's count and its share, as a fraction of that share. The first session of a
/// gap is not counted, because sessions are whole.
pub(super) fn imbalance(servers: &[ServerStatus], shares: &[Option<f64>]) -> Option<f64> {
    let gap = |(server, share): (&ServerStatus, &Option<f64>)| {
        let gap = (f64::from(server.connections) - (*share)?).abs();
        Some((gap - 1.0).max(0.0) / (*share)?.max(1.0))
    };
    servers.iter().zip(shares).filter_map(gap).reduce(f64::max)
}
