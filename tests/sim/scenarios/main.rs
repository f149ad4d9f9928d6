//! What a real clock cannot show: that nothing happens, and what comes of an exact order of events.

mod concurrency;
mod contract;
mod departures;
mod drains;
mod failover;
mod keys;
mod locks;
mod memory;
mod moves;
mod observers;
mod policies;
mod rebalancing;
mod reconnects;
mod sessions;
mod soak;
mod stops;
mod streams;
mod waves;
mod work;
mod zookeeper;

use std::time::Duration;

use zklb_sim::{Cluster, Network, simulate};

/// Long enough for anything that is going to happen: many reviews, and every pause of the rebalancer.
const QUIET: Duration = Duration::from_secs(20);

/// Runs `script` on a LAN, with each of a few seeds.
fn on_a_lan(script: impl AsyncFn(Cluster) + Copy + 'static) {
    with_seeds(0..3, Network::LAN, script);
}

fn with_seeds(
    seeds: std::ops::Range<u64>,
    network: Network,
    script: impl AsyncFn(Cluster) + Copy + 'static,
) {
    for seed in seeds {
        println!("seed {seed}");
        simulate(seed, network, async move |world| script(Cluster::start(world)).await);
    }
}

const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}
