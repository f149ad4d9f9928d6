//! The steps of a stream's admission that are up to the server's owner.

use std::future::ready;
use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use bytes::Bytes;
use zklb_net::sys::{TcpStream, Transport};
use zklb_wire::Origin;

use super::guard::StreamGuard;

/// What a [`StreamServer`](crate::extension::StreamServer) does with each connection.
///
/// A connection goes through these steps, in a task of its own:
///
/// 1. [`read_preamble`](Self::read_preamble), unless the server requires a hello.
/// 2. TLS and the hello, where the server has them. The connection is then counted, or refused.
/// 3. [`prepare`](Self::prepare). A client that has sent a hello is welcomed only if this succeeds.
/// 4. [`serve`](Self::serve).
///
/// The [hello timeout](crate::Builder::hello_timeout) bounds all steps but the last.
pub trait StreamHandler: Send + Sync + 'static {
    /// What a stream needs in order to be served, such as a proxy's connection to its upstream.
    type Prepared: Send;

    /// Reads what precedes TLS and the client's own bytes, and returns the client's origin if that names one.
    ///
    /// An error closes the connection. One of the kind [`InvalidData`](io::ErrorKind::InvalidData) is also logged, and
    /// counted as a refusal.
    fn read_preamble(
        &self,
        _socket: &mut TcpStream,
    ) -> impl Future<Output = io::Result<Option<Origin>>> + Send {
        ready(Ok(None))
    }

    /// Gets what a stream needs. On an error, a client that has sent a hello is told that the server is down, and so
    /// tries another. Any other client is reset.
    fn prepare(&self) -> impl Future<Output = io::Result<Self::Prepared>> + Send;

    /// Disposes of what was prepared for a client that has gone before its welcome.
    fn discard(&self, _prepared: Self::Prepared) {}

    /// Takes an admitted stream. The stream can outlive this call, since it counts until its guard is dropped.
    fn serve(
        &self,
        stream: AdmittedStream,
        prepared: Self::Prepared,
    ) -> impl Future<Output = ()> + Send;

    /// Approves the address that the server moves to, if it started with no route to ZooKeeper and has now found one.
    /// While this fails, the server logs the error and accepts nothing.
    fn check_address(&self, _address: SocketAddr) -> io::Result<()> {
        Ok(())
    }
}

/// A connection that a server has admitted and counted.
#[derive(Debug)]
#[non_exhaustive]
pub struct AdmittedStream {
    /// Keeps the stream counted. Drop it before the transport, so that a stream which is seen to close no longer counts.
    pub guard: StreamGuard,
    /// The connection, after any TLS handshake.
    pub transport: Transport,
    /// The client, as the hello or the preamble names it, and otherwise the connection's own addresses.
    pub origin: Origin,
    /// When the server accepted the connection.
    pub accepted_at: Instant,
    /// The client's first bytes, which were read together with its hello.
    pub early_bytes: Bytes,
}
