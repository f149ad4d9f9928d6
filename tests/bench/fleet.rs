//! What an idle session costs a server.

use std::time::Duration;

use tokio::time::sleep;
use zklb_client::Client;
use zklb_testkit::Cluster;
use zklb_testkit::procfs::{cpu_time, resident};

use crate::bare;
use crate::table::Table;

const SESSIONS: usize = 15_000;
const IDLE: Duration = Duration::from_secs(6);
const GROWTH: &str = "KiB of growth per session";
const WHOLE: &str = "KiB per session, whole process";

pub async fn run() -> Table {
    let mut table = Table::new("memory: 15,000 idle sessions on one server, after a request each");
    let cluster = Cluster::start(1).await;
    let each = |bytes: usize| bytes as f64 / 1024.0 / SESSIONS as f64;
    for _ in 0..3 {
        let server = cluster.server("").await;
        let (client, before, mut sessions) =
            (Client::new(vec![server.address()]), resident(&server), Vec::new());
        for _ in 0..SESSIONS {
            let session = client.connect().await.unwrap();
            session.call(&[0; 64][..]).await.unwrap();
            sessions.push(session);
        }
        let busy = cpu_time(&server);
        sleep(IDLE).await;
        assert_eq!(server.count().await as usize, SESSIONS);
        table.add(GROWTH, "zklb", each(resident(&server) - before));
        table.add(WHOLE, "zklb", each(resident(&server)));
        table.add(
            "% of a core, heartbeat 2 s",
            "zklb",
            100.0 * (cpu_time(&server) - busy).div_duration_f64(IDLE),
        );
        for session in sessions {
            session.close().await;
        }

        let server = bare::start().await;
        let (before, mut streams) = (resident(&server), Vec::new());
        for _ in 0..SESSIONS {
            let mut stream = bare::connect(server.port).await;
            bare::echo(&mut stream).await;
            streams.push(stream);
        }
        table.add(GROWTH, "bare tokio echo", each(resident(&server) - before));
        table.add(WHOLE, "bare tokio echo", each(resident(&server)));
    }
    table
}
