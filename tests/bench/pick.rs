//! One pick among 1,000 servers under each policy, and by least connections among 100 and 10,000.

use std::hint::black_box;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use zklb_balance::{Count, Listing, Outcomes, Pick, Policy, Roster, Rules, Sampler};

use crate::effort::rounds;
use crate::table::Table;

const PICKS: u32 = 20_000;

/// Weights from 1 to 4, nearly level loads, and a measured round trip for each.
fn fleet(servers: usize, rng: &mut Rng) -> Roster<String> {
    let addresses =
        Vec::from_iter((0..servers).map(|n| format!("10.0.{}.{}:18080", n / 250, n % 250)));
    let listing = |address: &String| {
        let weight = NonZeroU32::MIN.saturating_add(rng.u32(..4));
        let connections = weight.get() * 1000 + rng.u32(..10);
        let count = Some(Count { connections, weight, ..Count::default() });
        Listing { count, cap: Some(10_000), ..Listing::new(address.clone()) }
    };
    let mut roster = Roster::default();
    let now = Instant::now();
    roster.list(addresses.iter().map(listing), now);
    let mut sampler = Sampler::for_picks();
    sampler.list(addresses.clone(), rng);
    if !sampler.is_whole() {
        roster.sample(sampler.draw(rng).into_iter().map(|(address, _)| Listing::new(address)), now);
    }
    for address in &addresses {
        let round_trip = Some(Duration::from_micros(rng.u64(500..20_000)));
        roster.called(address, Outcomes { calls: 1, failures: 0, sent_at: now, round_trip }, now);
    }
    roster
}

pub fn run() -> Table {
    let mut table = Table::new("one decision among 1,000 servers");
    let mut rng = Rng::with_seed(1);
    let keys = Vec::from_iter((0..1000).map(|n| Arc::from(format!("user:{n}").as_bytes())));
    for (name, servers, policy, hash_bound) in [
        ("least-connections", 1000, Policy::LeastConnections, None),
        ("the same among 100", 100, Policy::LeastConnections, None),
        ("the same among 10,000", 10_000, Policy::LeastConnections, None),
        ("round-robin", 1000, Policy::RoundRobin, None),
        ("random", 1000, Policy::Random, None),
        ("response-time", 1000, Policy::ResponseTime, None),
        ("hash", 1000, Policy::Hash, None),
        ("hash, bounded", 1000, Policy::Hash, Some(1.25)),
    ] {
        let mut roster = fleet(servers, &mut rng);
        roster.set_rules(Rules { policy, hash_bound, ..Rules::default() });
        for _ in rounds(15) {
            let began = Instant::now();
            for key in keys.iter().cycle().take(PICKS as usize) {
                black_box(Pick::new(Arc::clone(key)).next_round(&mut roster, &mut rng));
            }
            table.add("µs", name, (began.elapsed() / PICKS).as_secs_f64() * 1e6);
        }
    }
    table
}
