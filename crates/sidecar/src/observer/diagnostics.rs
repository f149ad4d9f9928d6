//! The sockets on some ports, from Linux's socket diagnostics. The kernel does the filtering, and needs no
//! privilege for it.

use std::collections::{BTreeSet, HashMap};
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
/// The most ports in one filter, whose jumps have 16 bits.
const MAX_PORTS: usize = 4096;
/// Offsets in `struct tcp_info`, which only ever grows at its end.
const BYTES_ACKED: usize = 120;
const BYTES_RECEIVED: usize = 128;

type Sockets = HashMap<u16, Vec<Socket>>;

/// Something that changes whenever a TCP connection in this network opens or closes, and is cheap to read.
pub(crate) fn churn() -> Option<String> {
    let snmp = std::fs::read_to_string("/proc/net/snmp").ok()?;
    let mut rows = snmp.lines().filter(|row| row.starts_with("Tcp:")).map(|row| row.split(' '));
    let columns = rows.next()?.zip(rows.next()?);
    let is_telling = |(name, _): &(&str, _)| name.ends_with("Opens") || *name == "CurrEstab";
    Some(columns.filter(is_telling).flat_map(|(_, count)| [count, " "]).collect())
}

/// Fails if the kernel tells nothing of the sockets on `port`. It asks only for those that listen, which is quick.
pub(crate) fn check(port: u16) -> io::Result<()> {
    let kernel = netlink_sys::Socket::new(NETLINK_SOCK_DIAG)?;
    kernel.send(&request(AF_INET, &[port], &StateFlags::LISTEN, false), 0)?;
    receive(&kernel, &mut Vec::new())
}

/// The sockets on each of `ports` that listen or are established. This blocks for as long as the kernel takes to walk its
/// table.
pub(crate) fn sockets_on_ports(ports: &[u16], with_volumes: bool) -> io::Result<Sockets> {
    let kernel = netlink_sys::Socket::new(NETLINK_SOCK_DIAG)?;
    let ports = BTreeSet::from_iter(ports.iter().copied());
    let mut sockets = Sockets::new();
    let mut find = |family, states, ports: Vec<u16>| {
        let mut found = Vec::new();
        for ports in ports.chunks(MAX_PORTS) {
            kernel.send(&request(family, ports, &states, with_volumes), 0)?;
            receive(&kernel, &mut found)?;
        }
        found.iter().for_each(|(port, socket)| sockets.entry(*port).or_default().push(*socket));
        io::Result::Ok(BTreeSet::from_iter(found.into_iter().map(|(port, _)| port)))
    };
    // Listeners are in a small table of their own, and tell which walks of the large one can be spared.
    // A program that listens on :: has its IPv4 clients on IPv6 sockets.
    let v4 = find(AF_INET, StateFlags::LISTEN, ports.iter().copied().collect())?;
    let v6 = find(AF_INET6, StateFlags::LISTEN, ports.iter().copied().collect())?;
    for (family, own, other) in [(AF_INET, &v4, &v6), (AF_INET6, &v6, &v4)] {
        let is_used = |port: &u16| own.contains(port) || !other.contains(port);
        find(family, StateFlags::ESTABLISHED, ports.iter().copied().filter(is_used).collect())?;
    }
    Ok(sockets)
}

fn request(family: u8, ports: &[u16], states: &StateFlags, with_volumes: bool) -> Vec<u8> {
    let extensions = if with_volumes { ExtensionFlags::INFO } else { ExtensionFlags::empty() };
    let states = states.clone();
    let any = if family == AF_INET { SocketId::new_v4() } else { SocketId::new_v6() };
    // The kernel compares a single port before it touches a socket, which is quicker than a filter.
    let (source_port, filter) = match ports {
        [port] => (*port, Vec::new()),
        _ => (0, filter_for(ports)),
    };
    let socket_id = SocketId { source_port, ..any };
    let request = InetRequest { family, protocol: IPPROTO_TCP, extensions, states, socket_id };
    let mut message = NetlinkMessage::from(SockDiagMessage::InetRequest(request));
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    // The library has no attributes for a request, so the filter is appended, and the length in the header mended.
    bytes.extend(filter);
    let length = bytes.len() as u32;
    bytes[..4].copy_from_slice(&length.to_ne_bytes());
    bytes
}

/// The attribute `INET_DIAG_REQ_BYTECODE`, with a program that accepts the sockets on any of `ports`.
///
/// An instruction is a code and two forward jumps, for true and for false. A socket is accepted by a jump to the very
/// end, and rejected by one to four bytes beyond it.
fn filter_for(ports: &[u16]) -> Vec<u8> {
    const BYTECODE: u16 = 1;
    const JUMP: u8 = 1;
    const SOURCE_PORT_EQUALS: u8 = 11;
    let instruction = |code, yes, no: u16| [[code, yes], no.to_ne_bytes()];
    let mut left = 12 * ports.len() as u16 + 4;
    let mut words = vec![(4 + left).to_ne_bytes(), BYTECODE.to_ne_bytes()];
    for port in ports {
        words.extend(instruction(SOURCE_PORT_EQUALS, 8, 12));
        words.extend(instruction(0, 0, *port));
        words.extend(instruction(JUMP, 4, left - 8));
        left -= 12;
    }
    words.extend(instruction(JUMP, 4, 8));
    words.concat()
}

fn receive(kernel: &netlink_sys::Socket, sockets: &mut Vec<(u16, Socket)>) -> io::Result<()> {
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
                    sockets.push((found.header.socket_id.source_port, socket(&found)))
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

        let other = TcpListener::bind("127.0.0.1:0").unwrap();
        let _unasked = TcpListener::bind("127.0.0.1:0").unwrap();
        let ports = [&listener, &other].map(|it| it.local_addr().unwrap().port());
        for asked in [&ports[..1], &ports] {
            let sockets = sockets_on_ports(asked, false).unwrap();
            let peers = Vec::from_iter(sockets[&ports[0]].iter().map(|socket| socket.peer));
            assert_eq!(peers, [None, client.local_addr().ok()]);
            assert_eq!(sockets.len(), asked.len());
        }
    }
}
