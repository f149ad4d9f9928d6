//! One run: a script on a host of its own, and the hosts and faults that it asks for.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use futures_util::future::LocalBoxFuture;

use crate::host::Host;
use crate::network::{Links, Network, Partition};

/// The wall clock at the start of each run, in the year 2027.
const EPOCH: Duration = Duration::from_secs(1_800_000_000);
/// Only a script that hangs takes this long.
const LONGEST_RUN: Duration = Duration::from_hours(2);

/// What a script can do to its surroundings. It takes effect with the next tick.
#[derive(Clone)]
pub struct World {
    /// The host that the script itself runs on.
    pub own_ip: IpAddr,
    changes: Rc<RefCell<Vec<Change>>>,
}

enum Change {
    AddHost(IpAddr, LocalBoxFuture<'static, turmoil::Result>),
    Link(IpAddr, IpAddr, Option<Partition>),
}

impl World {
    /// Adds a host with no process. `name` is what logs call it, and must be new.
    pub fn host(&self, name: &str) -> Host {
        let (host, software) = Host::new(turmoil::lookup(name));
        self.changes.borrow_mut().push(Change::AddHost(host.ip, software));
        host
    }

    pub fn partition(&self, host: IpAddr, peer: IpAddr, partition: Partition) {
        self.changes.borrow_mut().push(Change::Link(host, peer, Some(partition)));
    }

    pub fn heal(&self, host: IpAddr, peer: IpAddr) {
        self.changes.borrow_mut().push(Change::Link(host, peer, None));
    }
}

/// Runs `script` to its end. The same seed, network and script always give the same run.
pub fn simulate<T: 'static>(
    seed: u64,
    network: Network,
    script: impl AsyncFnOnce(World) -> T + 'static,
) -> T {
    fastrand::seed(seed);
    crate::zookeeper::install();
    let mut sim = turmoil::Builder::new()
        .rng_seed(seed)
        .enable_random_order()
        .epoch(SystemTime::UNIX_EPOCH + EPOCH)
        .simulation_duration(LONGEST_RUN)
        .tick_duration(network.tick())
        .min_message_latency(network.latency)
        .max_message_latency(network.max_latency())
        .tcp_capacity(network.window)
        .build();
    let world = World { own_ip: sim.lookup("script"), changes: Rc::default() };
    let outcome = Rc::new(Cell::new(None));
    let changes = world.changes.clone();
    let result = outcome.clone();
    let mut links = Links::new(network, fastrand::Rng::new());
    links.add_host(world.own_ip);
    sim.client("script", async move {
        result.set(Some(script(world).await));
        Ok(())
    });

    while !sim.step().unwrap_or_else(|error| panic!("seed {seed}: {error}")) {
        for change in changes.take() {
            match change {
                Change::AddHost(ip, software) => {
                    let software = Cell::new(Some(software));
                    sim.host(ip, move || {
                        software.take().expect("turmoil restarts no host of ours")
                    });
                    links.add_host(ip);
                }
                Change::Link(host, peer, partition) => links.set(&sim, host, peer, partition),
            }
        }
        links.before_step(&sim);
    }
    outcome.take().expect("the script has ended")
}
