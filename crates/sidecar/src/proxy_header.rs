//! The PROXY header, in version 2, by which a program learns its client's address.

use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use proxy_header::{ProxiedAddress, ProxyHeader};
use zklb_server::origin_across;
use zklb_wire::Origin;

/// The header for a stream from `origin`, or with none for a connection of our own.
pub(crate) fn encode(origin: Option<Origin>) -> Bytes {
    let header =
        origin.map(in_one_family).map_or(ProxyHeader::with_local(), ProxyHeader::with_address);
    let mut bytes = Vec::new();
    // Only addresses of two families fail to be encoded.
    let _ = header.encode_v2(&mut bytes);
    bytes.into()
}

/// The header that a listener sends from `local` to `server`, which may be on another host.
pub(crate) fn encode_across(
    origin: Option<Origin>,
    local: SocketAddr,
    server: SocketAddr,
) -> Bytes {
    encode(origin.map(|origin| origin_across(origin, local, server)))
}

fn in_one_family(Origin { source, destination, .. }: Origin) -> ProxiedAddress {
    let widen = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) if source.is_ipv6() || destination.is_ipv6() => {
            (ip.to_ipv6_mapped(), address.port()).into()
        }
        _ => address,
    };
    ProxiedAddress::stream(widen(source), widen(destination))
}
