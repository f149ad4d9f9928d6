//! Handlers that remember things, which no move for the sake of balance may lose.

use std::future::ready;

use futures_util::future::try_join_all;
use tokio::time::sleep;
use zklb_client::{BreakerMode, Client, Session};
use zklb_server::{Builder, Request};
use zklb_sim::{Cluster, SimServer, eventually};

use crate::{QUIET, on_a_lan};

/// Keeps a shopping cart in each handler, and leaves it with the client only when it is told to "save".
async fn shop(cluster: &Cluster, settings: Builder) -> SimServer {
    let server = cluster.serve(settings, |session| {
        let mut cart = session.state_from_client().map(|it| it.to_vec()).unwrap_or_default();
        move |request: Request| {
            match &request.payload()[..] {
                b"save" => session.leave_state(cart.clone()).unwrap(),
                item => cart.extend_from_slice(item),
            }
            ready(Ok(cart.clone().into()))
        }
    });
    eventually("its record", || !cluster.published(&server).is_empty()).await;
    server
}

async fn open(client: &Client) -> Vec<Session> {
    try_join_all((0..20).map(|_| client.connect())).await.unwrap()
}

/// Sends `request` on each session, and checks that its cart then holds the milk.
async fn all_have_milk_after(request: &'static str, sessions: &[Session]) {
    for session in sessions {
        assert_eq!(session.call(request).await.unwrap(), "milk");
    }
}

#[test]
fn a_join_moves_a_session_only_once_its_handler_has_left_state() {
    on_a_lan(async |cluster| {
        let _old = shop(&cluster, cluster.settings()).await;
        let sessions = open(&Client::new(cluster.service())).await;
        all_have_milk_after("milk", &sessions).await;
        let new = shop(&cluster, cluster.settings()).await;
        sleep(QUIET).await;
        all_have_milk_after("", &sessions).await;

        all_have_milk_after("save", &sessions).await;
        eventually("the servers to level", || new.count() >= 9).await;
        all_have_milk_after("", &sessions).await;
    });
}

#[test]
fn a_lowered_cap_costs_no_session_its_memory_and_a_stop_moves_them_all() {
    on_a_lan(async |cluster| {
        let old = shop(&cluster, cluster.settings()).await;
        let sessions = open(&Client::new(cluster.service())).await;
        all_have_milk_after("milk", &sessions).await;
        let new = shop(&cluster, cluster.settings()).await;
        cluster.set(Some(&old), "max-connections", "5").await;
        sleep(QUIET).await;
        all_have_milk_after("", &sessions).await;

        old.stop();
        new.holds(20).await;
    });
}

#[test]
fn a_session_returns_to_its_zone_only_once_its_handler_has_left_state() {
    on_a_lan(async |cluster| {
        let _abroad = shop(&cluster, cluster.settings().zone("b")).await;
        let sessions = open(&Client::builder(cluster.service()).zone("a").build()).await;
        all_have_milk_after("milk", &sessions).await;
        let home = shop(&cluster, cluster.settings().zone("a")).await;
        sleep(QUIET).await;
        all_have_milk_after("", &sessions).await;

        all_have_milk_after("save", &sessions).await;
        home.holds(20).await;
        all_have_milk_after("", &sessions).await;
    });
}

#[test]
fn a_breaker_that_closes_again_costs_no_session_its_memory() {
    on_a_lan(async |cluster| {
        let first = shop(&cluster, cluster.settings()).await;
        let client = Client::new(cluster.service());
        let sessions = open(&client).await;
        let second = shop(&cluster, cluster.settings()).await;
        client.force_breaker(&first.address(), BreakerMode::Open);
        second.holds(20).await;
        all_have_milk_after("milk", &sessions).await;

        client.force_breaker(&first.address(), BreakerMode::Auto);
        sleep(QUIET).await;
        all_have_milk_after("", &sessions).await;
    });
}
