//! The header of HAProxy's PROXY protocol, by which a proxy tells the next hop its client's address.
//!
//! Both versions are read, and version 2 is written.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use proxy_header::{Error, ParseConfig, ProxiedAddress, ProxyHeader};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use zklb_server::extension::origin_across;
use zklb_wire::Origin;

/// The longest header that is read. Only one that carries a certificate is longer.
const MAX_HEADER: usize = 4096;

/// Reads the header from `socket`, and no byte beyond it. The caller bounds the wait.
///
/// Returns `None` if the header names no client, as in a balancer's own health checks. Fails with `InvalidData` if
/// the connection begins with anything else, and with `UnexpectedEof` if it ends first.
pub(crate) async fn read(socket: &mut TcpStream) -> io::Result<Option<Origin>> {
    let config = ParseConfig { include_tlvs: false, ..ParseConfig::default() };
    let invalid = || {
        let message = "its connection does not begin with a PROXY header of up to 4 KiB";
        io::Error::new(ErrorKind::InvalidData, message)
    };
    let mut buffer = vec![0; MAX_HEADER];
    let mut consumed = 0;
    loop {
        let seen = match socket.peek(&mut buffer[consumed..]).await? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            more => consumed + more,
        };
        match ProxyHeader::parse(&buffer[..seen], config) {
            Ok((header, length)) => {
                let origin = header.proxied_address().map(|named| Origin {
                    source: named.source,
                    destination: named.destination,
                    bound: false,
                });
                socket.read_exact(buffer.get_mut(consumed..length).ok_or_else(invalid)?).await?;
                return Ok(origin);
            }
            // All that has come is part of the header. Consuming it makes the next peek wait for more.
            Err(Error::BufferTooShort) if seen < MAX_HEADER => {
                socket.read_exact(&mut buffer[consumed..seen]).await?;
                consumed = seen;
            }
            Err(_) => return Err(invalid()),
        }
    }
}

/// The header for a stream from `origin`. With no origin it marks a connection of the sidecar's own, such as a check.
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

/// A header has both addresses in one family, so an IPv4 address beside an IPv6 one is mapped to IPv6.
fn in_one_family(Origin { source, destination, .. }: Origin) -> ProxiedAddress {
    let widen = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) if source.is_ipv6() || destination.is_ipv6() => {
            (ip.to_ipv6_mapped(), address.port()).into()
        }
        _ => address,
    };
    ProxiedAddress::stream(widen(source), widen(destination))
}
