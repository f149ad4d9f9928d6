//! A connection to a database server, with TLS if that has been asked for.

use std::io;

use zklb_net::sys::{TcpStream, Transport};
use zklb_net::tls::{self, ClientTls};
use zklb_protocols::StreamProtocol;
use zklb_protocols::database::{Error, Link, postgres};
use zklb_registry::Address;

/// A connection on which zklb itself talks to a server.
pub(crate) type ServerLink = Link<Transport>;

/// Starts TLS on a new connection to `server`, if there is `tls`. It never falls back on the clear.
pub(crate) async fn open(
    socket: TcpStream,
    server: &Address,
    protocol: StreamProtocol,
    tls: Option<&ClientTls>,
) -> Result<ServerLink, Error> {
    let mut link = Link::new(socket);
    let Some(tls) = tls else { return Ok(Link::new(Transport::Plain(link.socket))) };
    if protocol == StreamProtocol::Postgres
        && !postgres::request_tls(&mut link, postgres::SSL_REQUEST).await?
    {
        return Err(io::Error::other("it does not offer TLS").into());
    }
    Ok(Link::new(tls::connect(tls, server.host().as_str(), link.socket).await?))
}

/// Whether nobody else can read the connection, because it has TLS or does not leave this machine.
pub(crate) fn is_private(link: &ServerLink) -> bool {
    let socket = link.socket.socket();
    let is_local = |peer: std::net::SocketAddr| {
        peer.ip().to_canonical().is_loopback()
            || socket.local_addr().is_ok_and(|own| own.ip() == peer.ip())
    };
    matches!(link.socket, Transport::Secure { .. }) || socket.peer_addr().is_ok_and(is_local)
}
