//! The order in which the nodes of an ensemble are tried.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;
use zklb_net::{Address, resolve};

use crate::config::Config;

/// A name that takes longer sits this round out, and its answer serves the next.
const LOOKUP_WITHIN: Duration = Duration::from_secs(1);

/// The nodes of one round at random, but with the one that has just been `lost` at the end. Every address of a
/// name is a node, except under TLS: there the client verifies the host that it dials, so it must get the name.
pub(super) async fn in_turn(config: &Config, lost: Option<&Address>) -> Vec<Address> {
    let expand = async |node: &Address| match config.tls {
        Some(_) => vec![node.clone()],
        None => {
            let found = timeout(LOOKUP_WITHIN, resolve(node)).await;
            found.into_iter().flatten().flatten().map(Address::from).collect()
        }
    };
    let nodes = join_all(config.ensemble.nodes().iter().map(expand)).await;
    let mut nodes = Vec::from_iter(BTreeSet::from_iter(nodes.into_iter().flatten()));
    fastrand::shuffle(&mut nodes);
    nodes.sort_by_key(|node| Some(node) == lost);
    nodes
}
