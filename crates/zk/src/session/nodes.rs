//! Which nodes to try, and how to spell them for `zookeeper_client`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::config::Config;
use zklb_net::Address;
use zklb_net::resolve;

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

/// When connecting fails at once (no route, no descriptors), the client's reconnect loop never looks at its
/// deadline, and in the end spins without yielding. A host that goes through the resolver always yields first,
/// so IP addresses are written in forms that only the resolver reads.
pub(super) fn for_client(node: &Address) -> String {
    match node.host().ip() {
        Some(IpAddr::V4(ip)) => format!("{}:{}", ip.to_bits(), node.port()),
        Some(IpAddr::V6(ip)) => format!("[{ip}%0]:{}", node.port()),
        None => node.to_string(),
    }
}

/// The same under TLS, where a host must keep its spelling. What yields is then one more host, which the
/// resolver refuses without asking anyone.
#[cfg(feature = "tls")]
pub(super) fn for_tls_client(node: &Address) -> String {
    if node.host().ip().is_some() { format!("{node},..:1") } else { node.to_string() }
}

#[cfg(test)]
mod tests {
    use std::net::ToSocketAddrs;

    use super::*;

    #[test]
    fn only_the_resolver_reads_the_clients_spelling_and_it_finds_the_same_address() {
        for typed in ["10.1.2.3:7", "[fd00::5]:7"] {
            let spelled = for_client(&typed.parse().unwrap());
            let host = spelled.trim_end_matches(":7").trim_matches(['[', ']']);
            assert!(host.parse::<IpAddr>().is_err());
            assert_eq!((host, 7).to_socket_addrs().unwrap().next(), typed.parse().ok());
        }
    }
}
