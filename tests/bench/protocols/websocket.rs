//! A fourth server joins a WebSocket fleet whose clients are slow to come back.

use std::time::Duration;

use tokio::time::sleep;
use zklb_testkit::Cluster;
use zklb_testkit::stock::{Clients, Fleet, StockServer};

use super::until_level;
use crate::effort::rounds;
use crate::table::Table;

const CLIENTS: u32 = 400;
/// Longer than the two reviews after which a server sheds.
const REVIEWS: Duration = Duration::from_secs(3);
const CONSENTED: &str = "--protocol websocket --rebalance-streams";
const CLOSED: &str = "connections closed once it has joined";

pub async fn run() -> Table {
    let mut table =
        Table::new("400 clients that pause for 1 to 3 s before they reconnect; 3 servers become 4");
    for who in rounds(3).flat_map(|_| ["--protocol websocket", "--rebalance-streams"]) {
        let flags = if who.contains("protocol") { CONSENTED } else { who };
        let cluster = Cluster::start(1).await;
        let mut fleet = Fleet::start(&cluster, StockServer::Websockets, 3, Some(flags)).await;
        let listener = cluster.listener("").await;
        let mut clients = Clients::websockets(listener.port, CLIENTS);
        clients.level(fleet.ports()).await;
        sleep(REVIEWS).await;
        let early = clients.close_codes().len();

        fleet.add().await;
        let seconds = until_level(&clients, fleet.ports(), Duration::from_secs(60)).await;
        sleep(REVIEWS).await;
        clients.finish().await;
        let codes = clients.close_codes();
        table.add("connections closed while the clients arrive", who, early as f64);
        table.add(CLOSED, who, (codes.len() - early) as f64);
        let abrupt = codes.iter().filter(|code| **code != 1012).count();
        table.add("closed with another code than 1012", who, abrupt as f64);
        table.add("attempts to connect that failed", who, clients.failures().len() as f64);
        table.add("s until level", who, seconds.expect("the fleet stayed uneven"));
    }
    table.add(CLOSED, "the fewest possible", (CLIENTS / 4).into());
    table
}
