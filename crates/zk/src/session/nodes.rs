//! The order in which the nodes of an ensemble are tried.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;
use zklb_net::{Address, resolve};

use crate::config::Config;

/// A name whose lookup takes longer is skipped in this round. The lookup goes on, and its answer serves the next round.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// The nodes for one round of attempts in random order, with the one that has just been `lost` last. Each address of a
/// name counts as a node, except under TLS, where the name is needed to verify the certificate.
pub(super) async fn dial_order(config: &Config, lost: Option<&Address>) -> Vec<Address> {
    let expand = async |node: &Address| match config.tls {
        Some(_) => vec![node.clone()],
        None => {
            let found = timeout(LOOKUP_TIMEOUT, resolve(node)).await;
            found.into_iter().flatten().flatten().map(Address::from).collect()
        }
    };
    let nodes = join_all(config.ensemble.nodes().iter().map(expand)).await;
    let mut nodes = Vec::from_iter(BTreeSet::from_iter(nodes.into_iter().flatten()));
    fastrand::shuffle(&mut nodes);
    nodes.sort_by_key(|node| Some(node) == lost);
    nodes
}
