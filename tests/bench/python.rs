//! The module for Python beside kazoo and grpcio. Both servers of calls are in Rust, so that only the clients differ.

use zklb_testkit::{Cluster, Process, PythonModule};

use crate::bare;
use crate::effort::rounds;
use crate::table::Table;

/// A measure, its workload in `tests/python/rates.py`, and the peer.
const MEASURES: [(&str, &str, &str); 5] = [
    ("hand-offs a second among 8 threads", "hand-offs", "kazoo"),
    ("calls a second", "calls", "grpcio"),
    ("calls a second with 1 MB", "large-calls", "grpcio"),
    ("calls a second in asyncio", "asyncio-calls", "grpcio"),
    ("calls a second in asyncio, 64 at once", "concurrent-calls", "grpcio"),
];

pub async fn run() -> Table {
    let mut table = Table::new("one Python process, one ZooKeeper node");
    let (cluster, module) = (Cluster::start(1).await, PythonModule::default());
    let _server = cluster.server("").await;
    let tonic = bare::start_tonic().await;
    let rate = async |workload, library, seconds| {
        let mut script = module.script("rates.py", &cluster);
        let mut python =
            Process::spawn(script.args([workload, library, seconds]).arg(tonic.port.to_string()));
        assert!(python.exit().await.success());
        python.stdout().trim().parse::<f64>().unwrap()
    };
    // ZooKeeper's compiler has to settle.
    rate("hand-offs", "zklb", "10").await;
    for _ in rounds(5) {
        for (measure, workload, peer) in MEASURES {
            for library in ["zklb", peer] {
                table.add(measure, library, rate(workload, library, "1").await);
            }
        }
    }
    table
}
