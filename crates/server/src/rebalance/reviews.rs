//! A server's successive reviews of its share, whoever carries their plans out.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;
use zklb_balance::{Answers, Member, Plan, Rebalancer};
use zklb_log::warn;
use zklb_registry::{Peers, Protocol, Registry};

use crate::rebalance::peers;
use crate::state::State;

/// This server, and a sample of its peers with the number of servers that each stands for.
type View = (Member, Vec<(Member, f64)>);

pub(super) struct Reviews<'a> {
    state: &'a State,
    registry: &'a Registry,
    peers: Peers,
    rebalancer: Rebalancer,
    rng: Rng,
}

impl<'a> Reviews<'a> {
    pub(super) fn new(state: &'a State, registry: &'a Registry) -> Self {
        let peers = Peers::new(registry);
        Self { state, registry, peers, rebalancer: rebalancer_for(state), rng: Rng::new() }
    }

    /// Reads the records of the peers. A server with no connections has nothing to shed, and reads nothing.
    pub(super) async fn read(&mut self, prefers_own_zone: bool) -> Option<View> {
        match self.state.counter.count().connections {
            0 => None,
            _ => peers::read(self.state, self.registry, &mut self.peers, prefers_own_zone).await,
        }
    }

    /// Returns what to shed, and the time until the next review. With no `view`, the reviews start over.
    pub(super) fn decide(
        &mut self,
        view: Option<View>,
        answers: Answers,
        tolerance: f64,
    ) -> (Option<Plan>, Duration) {
        if view.is_none() {
            self.rebalancer.start_over();
        }
        let now = Instant::now().into();
        let plan = view.and_then(|(own, peers)| {
            self.state.guesses.lock().review(&own, &peers, now);
            self.rebalancer.review(own, peers, answers, tolerance, now, &mut self.rng)
        });
        if self.rebalancer.has_given_up() {
            warn!(
                "clients that leave keep coming back here, as behind a sticky balancer or with a peer out of their \
                 reach; shedding less often"
            );
        }
        self.state.counter.set_surplus(self.rebalancer.surplus());
        self.rebalancer.set_fleet(self.peers.names().len());
        (plan, self.rebalancer.period(&mut self.rng))
    }
}

fn rebalancer_for(state: &State) -> Rebalancer {
    match state.config.protocol {
        Protocol::Framed => Rebalancer::default(),
        _ => Rebalancer::for_reconnects(),
    }
}
