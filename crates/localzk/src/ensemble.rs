//! Nodes that know of each other.

use std::fmt::Write;

use tempfile::TempDir;

use crate::error::Error;
use crate::install::Install;
use crate::node::Node;
use crate::ports::{self, free_port};

/// One or more local nodes. Dropping it kills them and removes their data.
#[derive(Debug)]
pub struct Ensemble {
    // Declared first, so that the processes are gone before their directory is.
    nodes: Vec<Node>,
    _directory: TempDir,
}

impl Ensemble {
    /// Starts `size` nodes on free ports, and waits until all of them serve.
    pub async fn start(size: usize) -> Result<Self, Error> {
        Self::start_on(&(0..size).map(|_| free_port()).collect::<Result<Vec<_>, _>>()?).await
    }

    /// Starts a node on each of these client ports, and waits until all of them serve.
    pub async fn start_on(ports: &[u16]) -> Result<Self, Error> {
        let install = Install::find()?;
        let directory = TempDir::with_prefix("zklb-zookeeper-")?;
        let mut peers = String::new();
        if ports.len() > 1 {
            for id in 1..=ports.len() {
                let _ = writeln!(peers, "server.{id}=127.0.0.1:{}:{}", free_port()?, free_port()?);
            }
        }
        let create = |(id, &port): (usize, &u16)| {
            let home = directory.path().join(id.to_string());
            Node::create(install.clone(), home, id, ports::check(port)?, &peers)
        };
        let nodes = (1..).zip(ports).map(create).collect::<Result<_, _>>()?;
        let mut ensemble = Self { nodes, _directory: directory };
        ensemble.revive().await?;
        Ok(ensemble)
    }

    /// Starts the nodes that are not running, and waits until all of them serve.
    pub async fn revive(&mut self) -> Result<(), Error> {
        self.nodes.iter_mut().try_for_each(Node::spawn)?;
        for node in &mut self.nodes {
            node.ready().await?;
        }
        Ok(())
    }

    /// What clients pass as `--zk`.
    pub fn connect_string(&self) -> String {
        let addresses = self.nodes.iter().map(|node| format!("127.0.0.1:{}", node.port()));
        addresses.collect::<Vec<_>>().join(",")
    }

    /// The nodes.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The nodes, to kill and spawn.
    pub fn nodes_mut(&mut self) -> &mut [Node] {
        &mut self.nodes
    }
}
