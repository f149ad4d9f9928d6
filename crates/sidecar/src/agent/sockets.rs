//! Where a listening socket comes from: the service manager, the predecessor, or the kernel.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use socket2::SockRef;
use zklb_log::warn;
use zklb_net::sys::{self, Traffic};

use super::handover::message::SocketUse;

#[derive(Default)]
pub(super) struct Sockets {
    /// The service manager keeps these open, so their ports can never be bound anew.
    activated: Vec<Arc<TcpListener>>,
    /// The ports that roles have asked for.
    wanted: Vec<u16>,
    inherited: Vec<(SocketUse, TcpListener)>,
    control: Option<OwnedFd>,
}

impl Sockets {
    pub(super) fn from_service_manager(sockets: Vec<TcpListener>) -> Self {
        for socket in &sockets {
            // These are the options that `sys::listen` sets on a new socket.
            let _ = (socket.set_nonblocking(true), SockRef::from(socket).set_tcp_nodelay(true));
        }
        Self::with_activated(sockets.into_iter().map(Arc::new).collect())
    }

    pub(super) fn with_activated(activated: Vec<Arc<TcpListener>>) -> Self {
        Self { activated, ..Self::default() }
    }

    pub(super) fn inherit(&mut self, purpose: SocketUse, socket: OwnedFd) {
        match purpose {
            SocketUse::Control => self.control = Some(socket),
            SocketUse::Activated => self.activated.push(Arc::new(socket.into())),
            SocketUse::Admin | SocketUse::Role(_) | SocketUse::AgentCheck(_) => {
                self.inherited.push((purpose, socket.into()))
            }
        }
    }

    pub(super) fn take_control(&mut self) -> Option<OwnedFd> {
        self.control.take()
    }

    pub(super) fn is_activated(&self, address: SocketAddr) -> bool {
        self.activated.iter().any(|socket| is_at(socket, address))
    }

    /// Finds or binds a socket at `address`. For port 0, the socket that the predecessor used for `purpose` is kept.
    pub(super) async fn listen(
        &mut self,
        address: SocketAddr,
        purpose: Option<SocketUse>,
    ) -> io::Result<TcpListener> {
        self.wanted.push(address.port());
        if let Some(socket) = self.activated.iter().find(|socket| is_at(socket, address)) {
            return socket.try_clone();
        }
        let fits = |(used_for, socket): &(SocketUse, TcpListener)| match socket.local_addr() {
            Ok(local) if address.port() == 0 => {
                Some(*used_for) == purpose && local.ip() == address.ip()
            }
            _ => is_at(socket, address),
        };
        if let Some(index) = self.inherited.iter().position(fits) {
            return Ok(self.inherited.swap_remove(index).1);
        }
        let held =
            self.activated.iter().map(Arc::as_ref).chain(self.inherited.iter().map(|it| &it.1));
        let conflicting =
            held.filter_map(|it| it.local_addr().ok()).find(|it| it.port() == address.port());
        match (sys::listen(address, Traffic::Bytes).await, conflicting) {
            (Err(error), Some(conflicting)) if error.kind() == io::ErrorKind::AddrInUse => {
                let cause = format!(
                    "its port is open as {conflicting}, and a socket cannot change its address"
                );
                Err(io::Error::new(error.kind(), cause))
            }
            (socket, _) => socket?.into_std(),
        }
    }

    /// Returns the service manager's sockets, with a warning for each that no role uses. Unused inherited sockets close.
    pub(super) fn into_activated(self) -> Vec<Arc<TcpListener>> {
        for address in self.activated.iter().filter_map(|socket| socket.local_addr().ok()) {
            if !self.wanted.contains(&address.port()) {
                warn!("the service manager listens on {address}, where no role accepts");
            }
        }
        self.activated
    }
}

/// The wildcards of both families count as one address.
fn is_at(socket: &TcpListener, address: SocketAddr) -> bool {
    socket.local_addr().is_ok_and(|local| {
        let are_wildcards = local.ip().is_unspecified() && address.ip().is_unspecified();
        local.port() == address.port() && (local.ip() == address.ip() || are_wildcards)
    })
}
