//! A forwarder's part in admitting a connection: it reads any PROXY header, and dials the program.

use std::io;
use std::net::SocketAddr;

use tokio::net::TcpStream;
use zklb_net::sys::reset_on_close;
use zklb_registry::Address;
use zklb_server::extension::{AdmittedStream, StreamHandler};
use zklb_wire::Origin;

use crate::error::Error;
use crate::forwarder::streams::Streams;
use crate::proxy_header;

/// A forwarder's program, and the rules for reaching it.
#[derive(Debug)]
pub(super) struct Access {
    pub(super) program: Address,
    /// Whether each connection begins with a PROXY header.
    pub(super) accepts_proxy: bool,
    /// Whether the user has said who may connect, or has chosen the address to listen on.
    pub(super) may_leave_loopback: bool,
}

impl Access {
    /// A program takes its forwarder's connections for local ones, and may trust them with no password. So a forwarder
    /// listens off loopback only if the user has asked for that.
    pub(super) fn check_exposure(&self, address: SocketAddr) -> Result<(), Error> {
        if self.may_leave_loopback || address.ip().to_canonical().is_loopback() {
            Ok(())
        } else {
            Err(Error::Exposed { address, program: self.program.clone() })
        }
    }
}

pub(super) struct Handler {
    pub(super) access: Access,
    pub(super) streams: Streams,
}

impl StreamHandler for Handler {
    /// The connection to the program.
    type Prepared = TcpStream;

    async fn read_preamble(&self, socket: &mut TcpStream) -> io::Result<Option<Origin>> {
        if self.access.accepts_proxy { proxy_header::read(socket).await } else { Ok(None) }
    }

    async fn prepare(&self) -> io::Result<TcpStream> {
        let program = &self.access.program;
        let socket = zklb_net::connect(program).await.map_err(|error| {
            let message = format!("the server's program at {program} is down: {error}");
            io::Error::new(error.kind(), message)
        })?;
        socket.set_nodelay(true)?;
        Ok(socket)
    }

    fn discard(&self, program: TcpStream) {
        reset_on_close(&program);
    }

    async fn serve(&self, stream: AdmittedStream, program: TcpStream) {
        self.streams.relay(stream, program);
    }

    fn check_address(&self, address: SocketAddr) -> io::Result<()> {
        self.access.check_exposure(address).map_err(io::Error::other)
    }
}
