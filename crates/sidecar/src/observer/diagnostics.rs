//! The sockets on a port, from Linux's socket diagnostics. The kernel does the filtering, and needs no
//! privilege for it.

use std::io::{self, ErrorKind};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::inet::nlas::Nla;
use netlink_packet_sock_diag::inet::{
    ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags,
};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage, TCP_LISTEN};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use zklb_log::access::Volume;

use crate::observer::socket_count::Socket;

/// The most that the kernel puts in one datagram.
const DATAGRAM: usize = 32 * 1024;
/// Offsets in `struct tcp_info`, which only ever grows at its end.
const BYTES_ACKED: usize = 120;
const BYTES_RECEIVED: usize = 128;

/// Something that changes whenever a TCP connection in this network opens or closes, and is cheap to read.
pub(crate) fn churn() -> Option<String> {
    let snmp = std::fs::read_to_string("/proc/net/snmp").ok()?;
    let mut rows = snmp.lines().filter(|row| row.starts_with("Tcp:")).map(|row| row.split(' '));
    let columns = rows.next()?.zip(rows.next()?);
    let is_telling = |(name, _): &(&str, _)| name.ends_with("Opens") || *name == "CurrEstab";
    Some(columns.filter(is_telling).flat_map(|(_, count)| [count, " "]).collect())
}

/// The sockets on `port` that listen or are established. This blocks for as long as the kernel takes to walk its table.
pub(crate) fn sockets_on_port(port: u16, with_volumes: bool) -> io::Result<Vec<Socket>> {
    let kernel = netlink_sys::Socket::new(NETLINK_SOCK_DIAG)?;
    let mut sockets = Vec::new();
    let mut finds = |family, states| {
        let before = sockets.len();
        let extensions = if with_volumes { ExtensionFlags::INFO } else { ExtensionFlags::empty() };
        kernel.send(&request(family, port, states, extensions), 0)?;
        receive(&kernel, &mut sockets).map(|()| sockets.len() > before)
    };
    // Listeners are in a small table of their own, and tell which walks of the large one can be spared.
    // A program that listens on :: has its IPv4 clients on IPv6 sockets.
    let v4 = finds(AF_INET, StateFlags::LISTEN)?;
    let v6 = finds(AF_INET6, StateFlags::LISTEN)?;
    for (family, is_used) in [(AF_INET, v4 || !v6), (AF_INET6, v6 || !v4)] {
        if is_used {
            finds(family, StateFlags::ESTABLISHED)?;
        }
    }
    Ok(sockets)
}

fn request(
    family: u8,
    source_port: u16,
    states: StateFlags,
    extensions: ExtensionFlags,
) -> Vec<u8> {
    let any = if family == AF_INET { SocketId::new_v4() } else { SocketId::new_v6() };
    let socket_id = SocketId { source_port, ..any };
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
                    sockets.push(socket(&found))
                }
                NetlinkPayload::Done(done) if done.code == 0 => return Ok(()),
                NetlinkPayload::Done(done) => return Err(io::Error::from_raw_os_error(-done.code)),
                NetlinkPayload::Error(error) => return Err(error.into()),
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
    }
}

fn socket(InetResponse { header, nlas }: &InetResponse) -> Socket {
    let id = &header.socket_id;
    let peer = (id.destination_address.to_canonical(), id.destination_port).into();
    Socket {
        local: id.source_address.to_canonical(),
        peer: (header.state != TCP_LISTEN).then_some(peer),
        volume: nlas.iter().find_map(volume).map(|it| (u64::from_ne_bytes(id.cookie), it)),
    }
}

fn volume(attribute: &Nla) -> Option<Volume> {
    let Nla::TcpInfo(info) = attribute else { return None };
    let field = |offset| info.get(offset..)?.first_chunk().copied().map(u64::from_ne_bytes);
    Some(Volume { bytes_in: field(BYTES_RECEIVED)?, bytes_out: field(BYTES_ACKED)? })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_new_connection_shows_in_the_churn_and_on_its_port_alone() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let before = churn().unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _server = listener.accept().unwrap();
        assert_ne!(churn().unwrap(), before);

        let sockets = sockets_on_port(listener.local_addr().unwrap().port(), false).unwrap();
        let peers = Vec::from_iter(sockets.iter().map(|socket| socket.peer));
        assert_eq!(peers, [None, client.local_addr().ok()]);
    }
}
