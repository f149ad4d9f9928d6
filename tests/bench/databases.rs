//! What following PostgreSQL and Redis costs a listener, and what a change of primary costs its clients.

pub mod postgres;
pub mod redis;
pub mod switchover;

use std::process::Command;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use zklb_testkit::procfs::{resident, thread_time};
use zklb_testkit::{Cluster, Process};

use crate::effort::rounds;
use crate::table::Table;

const ROUNDS: u32 = 11;
const MOVES: u32 = 20;
/// The listener reads a session's state after a second of idleness.
const SETTLING: Duration = Duration::from_secs(4);

/// A proxy's name, its process and its port.
type Contender<'a> = (&'a str, &'a Process, u16);

/// Adds each contender's CPU time for one of the `requests` that `client` makes to a port.
async fn compare_cpu(
    table: &mut Table,
    measure: &str,
    mut contenders: Vec<Contender<'_>>,
    requests: u32,
    client: impl Fn(u16) -> Command,
) {
    for _ in rounds(ROUNDS) {
        for (who, process, port) in &contenders {
            let before = thread_time(process);
            assert!(Process::spawn(&mut client(*port)).exit().await.success());
            let used = thread_time(process).saturating_sub(before).as_secs_f64();
            table.add(measure, who, used * 1e6 / f64::from(requests));
        }
        contenders.reverse();
    }
}

/// Adds the memory that each contender takes for one of `count` connections, which `open` makes.
async fn compare_idle_memory<T>(
    table: &mut Table,
    contenders: &[Contender<'_>],
    count: usize,
    open: impl AsyncFn(u16) -> T,
) {
    for (who, process, port) in contenders {
        let mut connections = Vec::new();
        // The first half pays for whatever a process allocates only once.
        let mut sizes = Vec::new();
        for _ in 0..2 {
            for _ in 0..count {
                connections.push(open(*port).await);
                sleep(Duration::from_millis(1)).await;
            }
            sleep(SETTLING).await;
            sizes.push(resident(process) as f64);
        }
        table.add("KiB for an idle connection", who, (sizes[1] - sizes[0]) / 1024.0 / count as f64);
    }
}

/// Adds the time of the first answer after each move of one busy connection. `ask` returns the port of its server.
async fn time_moves(table: &mut Table, cluster: &Cluster, mut ask: impl AsyncFnMut() -> u16) {
    // The connection is on the primary until a replica is known to keep up.
    sleep(SETTLING).await;
    for _ in rounds(MOVES) {
        let source = ask().await;
        let drain = format!("drain 127.0.0.1:{source}");
        let (drained, took) = tokio::join!(cluster.zklb(&drain), async {
            loop {
                let asked_at = Instant::now();
                if ask().await != source {
                    break asked_at.elapsed();
                }
            }
        });
        drained.unwrap();
        table.add("ms for the request that waits for a move", "zklb", took.as_secs_f64() * 1e3);
        cluster.zklb(&format!("un{drain}")).await.unwrap();
    }
}

/// Adds by how much the memory of `listener` grows at most, until `transfer` has ended.
async fn watch_memory(
    table: &mut Table,
    measure: &str,
    listener: &Process,
    transfer: impl Future<Output = ()>,
) {
    let before = resident(listener);
    let mut most = before;
    let watch = async {
        loop {
            most = most.max(resident(listener));
            sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        () = transfer => {}
        () = watch => {}
    }
    table.add(measure, "zklb", (most - before) as f64 / f64::from(1 << 20));
}
