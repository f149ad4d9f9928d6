//! Many sessions at once, with the time counted in round trips.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use zklb_client::{Client, Request};
use zklb_sim::{Cluster, Network, Runner, spread};

use crate::{ms, with_seeds};

const FAR: Network = Network { latency: ms(50), ..Network::LAN };

/// There and back, with room for the segments that take longer than most.
fn round_trips(count: u32) -> Duration {
    FAR.latency * 3 * count
}

fn runner(cluster: &Cluster, sessions: usize) -> Runner {
    Runner::start(cluster, Client::builder(cluster.service()), sessions, 0)
}

#[test]
fn a_thousand_sessions_land_and_fail_over_in_a_few_round_trips() {
    // Every segment takes the same time, or the slowest of hundreds would decide.
    with_seeds(0..2, Network { slowest: 1, ..FAR }, async |cluster| {
        let round_trip = FAR.latency * 2;
        let servers = cluster.servers(4, cluster.settings().rebalance(false)).await;
        let began = Instant::now();
        let runner = runner(&cluster, 1000);
        runner.landed().await;
        assert!(began.elapsed() < round_trip.mul_f64(5.5), "{:?}", began.elapsed());
        assert_eq!(cluster.settles(&servers, 1000).await, [250; 4]);

        let killed = Instant::now();
        servers[3].kill();
        runner.fails_over(250).await;
        assert!(killed.elapsed() < round_trip.mul_f64(2.5), "{:?}", killed.elapsed());
        assert!(spread(&cluster.settles(&servers[..3], 1000).await) <= 1);
    });
}

#[test]
fn a_stopping_server_has_moved_every_session_in_time_and_no_request_has_timed_out() {
    with_seeds(0..2, FAR, async |cluster| {
        let servers = cluster.servers(3, cluster.settings()).await;
        let request = Request::new("ping").timeout(round_trips(5));
        let runner = Runner::sending(&cluster, Client::builder(cluster.service()), 900, 1, request);
        let on_it = cluster.settles(&servers, 900).await[0];
        sleep(ms(1000)).await;

        let stopped = Instant::now();
        servers[0].stop();
        servers[0].exit().await;
        assert!(stopped.elapsed() < ms(300) + round_trips(8), "{:?}", stopped.elapsed());
        cluster.settles(&servers[1..], 900).await;
        assert_eq!((runner.moves(), runner.failovers().len()), (on_it as usize, 0));
        runner.finish_unharmed().await;
    });
}

#[test]
fn a_crowd_that_found_every_server_full_lands_as_one_wave_when_another_joins() {
    with_seeds(0..2, FAR, async |cluster| {
        let full = cluster.settings().max_connections(std::num::NonZeroU32::new(5));
        let servers = cluster.servers(4, full).await;
        let crowd = runner(&cluster, 500);
        cluster.settles(&servers, 20).await;

        let newcomer = cluster.server(cluster.settings()).await;
        let joined = Instant::now();
        crowd.landed().await;
        assert!(joined.elapsed() < round_trips(10), "{:?}", joined.elapsed());
        newcomer.holds(480).await;
    });
}
