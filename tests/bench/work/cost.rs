//! What it costs a server of sessions to measure its work.

use zklb_client::Client;
use zklb_testkit::Cluster;

use crate::effort::rounds;
use crate::requests::framed;
use crate::table::Table;

/// One server is switched back and forth by the live setting, since two processes differ by more than is looked for.
pub async fn run() -> Table {
    let mut table = Table::new("64 bytes each way, 50 sessions, one server");
    let cluster = Cluster::start(1).await;
    let server = cluster.server("").await;
    let client = Client::new(vec![server.address()]);
    let mut modes = ["work", "connections"];
    for _ in rounds(40) {
        for mode in modes {
            cluster.zklb(&format!("config set balance {mode}")).await.unwrap();
            let name = format!("--balance {mode}");
            table.add("requests a second", &name, framed(&client, 1).await);
            table.add("requests a second, pipelined 64 deep", &name, framed(&client, 64).await);
        }
        modes.reverse();
    }
    table
}
