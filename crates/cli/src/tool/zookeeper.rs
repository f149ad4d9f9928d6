//! `zklb zookeeper`: a local ensemble to try things against.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use anyhow::Context;
use tokio::time::sleep;
use zklb_localzk::{Ensemble, Node};

use crate::process::log::destination;
use crate::process::signals::stop_or_hangup;
use crate::process::terminal::print_line;

#[derive(Debug, clap::Args)]
pub(crate) struct Flags {
    /// The first node's port, which the others follow; 0 takes free ones
    // The variable is not ZKLB_PORT, which would put ZooKeeper on the port meant for a work-server.
    #[arg(long, env = "ZKLB_ZOOKEEPER_PORT", default_value_t = 2181)]
    port: u16,

    /// How many nodes to run
    #[arg(long, env = "ZKLB_NODES", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=9))]
    nodes: u16,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    tokio::select! {
        // Ctrl-C also reaches the nodes, whose exit is then no failure.
        biased;
        () = stop_or_hangup()? => Ok(()),
        Err(error) = supervise(flags) => Err(error),
    }
}

async fn supervise(Flags { port, nodes }: Flags) -> anyhow::Result<Infallible> {
    let mut ensemble = if port == 0 {
        Ensemble::start(nodes.into()).await?
    } else {
        let last =
            port.checked_add(nodes - 1).context("--port leaves no room for the other nodes")?;
        Ensemble::start_on(&Vec::from_iter(port..=last)).await?
    };
    writeln!(destination::Writer, "ZooKeeper is ready; Ctrl-C stops it and removes its data")?;
    print_line(ensemble.connect_string())?;
    loop {
        sleep(Duration::from_millis(500)).await;
        // A user may kill some nodes as an experiment, so this fails only when all have exited.
        let checks = ensemble.nodes_mut().iter_mut().map(Node::check);
        checks.reduce(Result::or).transpose()?;
    }
}
