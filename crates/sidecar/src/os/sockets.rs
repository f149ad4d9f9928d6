//! The sockets on a port, from Linux's socket diagnostics. The kernel does the filtering, and needs no
//! privilege for it.

use std::io::{self, ErrorKind};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_LISTEN};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;

use crate::census::Socket;

/// The most that the kernel puts in one datagram.
const DATAGRAM: usize = 32 * 1024;

/// Those that listen or are established. It blocks for as long as the kernel takes to walk its table.
pub(crate) fn sockets_on_port(port: u16) -> io::Result<Vec<Socket>> {
    let (kernel, mut sockets) = (netlink_sys::Socket::new(NETLINK_SOCK_DIAG)?, Vec::new());
    // A program that listens on :: has its IPv4 clients on IPv6 sockets.
    for (family, any) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        kernel.send(&request(family, SocketId { source_port: port, ..any }), 0)?;
        receive(&kernel, &mut sockets)?;
    }
    Ok(sockets)
}

fn request(family: u8, socket_id: SocketId) -> Vec<u8> {
    let (states, extensions) =
        (StateFlags::ESTABLISHED | StateFlags::LISTEN, ExtensionFlags::empty());
    let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

fn receive(kernel: &netlink_sys::Socket, sockets: &mut Vec<Socket>) -> io::Result<()> {
    let mut datagram = Vec::with_capacity(DATAGRAM);
    loop {
        datagram.clear();
        kernel.recv(&mut datagram, 0)?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let message = NetlinkMessage::deserialize(rest).map_err(io::Error::other)?;
            rest = rest
                .get((message.header.length as usize).next_multiple_of(4)..)
                .unwrap_or_default();
            match message.payload {
                NetlinkPayload::InnerMessage(SockDiagMessage::InetResponse(found)) => {
                    sockets.push(socket(found.header))
                }
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                NetlinkPayload::Done(done) => return Err(io::Error::from_raw_os_error(-done.code)),
                NetlinkPayload::Error(error) => return Err(error.into()),
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
    }
}

fn socket(InetResponseHeader { state, socket_id: id, .. }: InetResponseHeader) -> Socket {
    let peer = (id.destination_address.to_canonical(), id.destination_port).into();
    Socket { local: id.source_address.to_canonical(), peer: (state != TCP_LISTEN).then_some(peer) }
}
