//! The PROXY header with which a listener's connector begins its own dials of plain servers.

use std::net::SocketAddr;

use bytes::Bytes;
use zklb_server::origin_across;
use zklb_wire::Origin;

use crate::proxy_header;

/// The header for a connection from `local` to `server`, which may be on another host.
pub(super) fn proxy_header(origin: Option<Origin>, local: SocketAddr, server: SocketAddr) -> Bytes {
    proxy_header::encode(origin.map(|origin| origin_across(origin, local, server)))
}
