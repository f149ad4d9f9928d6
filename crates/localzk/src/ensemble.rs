//! Starting one or more nodes as an ensemble.

use std::net::Ipv4Addr;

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
        Self::start_routed(size, |_, port| port).await
    }

    /// Starts a node on each of these client ports, and waits until all of them serve.
    pub async fn start_on(ports: &[u16]) -> Result<Self, Error> {
        Self::launch(Install::find()?, Ipv4Addr::LOCALHOST, ports, "", |_, port| port).await
    }

    /// Starts one node that takes clients at `ip` in place of loopback, and waits until it serves.
    pub async fn start_at(ip: Ipv4Addr, port: u16) -> Result<Self, Error> {
        Self::launch(Install::find()?, ip, &[port], "", |_, port| port).await
    }

    /// Like [`Self::start`], with more lines for each node's `zoo.cfg` and more options for its Java.
    pub async fn start_with(
        size: usize,
        settings: &str,
        java_options: &[&str],
    ) -> Result<Self, Error> {
        let java_options = java_options.iter().map(|option| option.to_string()).collect();
        let install = Install { java_options, ..Install::find()? };
        Self::launch(install, Ipv4Addr::LOCALHOST, &free_ports(size)?, settings, |_, port| port)
            .await
    }

    /// Like [`Self::start`], for testing partitions: when the node at some index follows the leader
    /// on some port, it dials `route(index, port)` instead.
    pub async fn start_routed(
        size: usize,
        route: impl FnMut(usize, u16) -> u16,
    ) -> Result<Self, Error> {
        Self::launch(Install::find()?, Ipv4Addr::LOCALHOST, &free_ports(size)?, "", route).await
    }

    async fn launch(
        install: Install,
        ip: Ipv4Addr,
        ports: &[u16],
        settings: &str,
        mut route: impl FnMut(usize, u16) -> u16,
    ) -> Result<Self, Error> {
        let directory = TempDir::with_prefix("zklb-zookeeper-")?;
        // A lone node runs standalone, with no peers.
        let peers =
            ports.iter().filter(|_| ports.len() > 1).map(|_| Ok((free_port()?, free_port()?)));
        let peers = peers.collect::<Result<Vec<_>, Error>>()?;
        let create = |(id, &port): (usize, &u16)| {
            let line = |(peer, &(quorum, election)): (usize, _)| {
                let quorum = if peer == id { quorum } else { route(id - 1, quorum) };
                format!("server.{peer}=127.0.0.1:{quorum}:{election}\n")
            };
            let peers: String = (1..).zip(&peers).map(line).collect();
            let home = directory.path().join(id.to_string());
            Node::create(
                install.clone(),
                home,
                id,
                (ip, ports::check(port)?).into(),
                &(peers + settings),
            )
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
        let addresses = self.nodes.iter().map(|node| node.address().to_string());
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

fn free_ports(count: usize) -> Result<Vec<u16>, Error> {
    (0..count).map(|_| free_port()).collect()
}
