//! TLS, which comes before the hello. A peer that fails it learns nothing, not even the count.

use std::fmt::Display;
use std::net::SocketAddr;
use std::num::NonZeroU32;

use tokio::net::TcpStream;
use zklb_log::warn;
use zklb_tls::{ServerTls, Transport, is_tls_fault};
use zklb_wire::{Count, Frame, Link, Reason};

use crate::shared::Shared;

/// The first byte of TLS. That of a hello is 0.
const HANDSHAKE_RECORD: u8 = 22;

/// `None` once the peer has been turned away and has gone. The caller bounds the wait.
pub(crate) async fn pass(
    socket: TcpStream,
    peer: SocketAddr,
    shared: &Shared,
) -> Option<Transport> {
    let report = |cause: &dyn Display| {
        warn!("refusing {peer}: {cause}");
        shared.meters.get().inspect(|meters| meters.refused(Reason::Tls));
    };
    match &shared.settings.tls {
        None => Some(Transport::Plain(socket)),
        Some(tls) => Box::pin(demand(tls, socket, report)).await,
    }
}

async fn demand(
    tls: &ServerTls,
    socket: TcpStream,
    report: impl Fn(&dyn Display),
) -> Option<Transport> {
    let mut first = [0];
    // A health check that only connects, or a client that gives its dial up, is nothing to report.
    if socket.peek(&mut first).await.ok()? == 0 {
        return None;
    }
    if first == [HANDSHAKE_RECORD] {
        let failed = |error| {
            if is_tls_fault(&error) {
                report(&error);
            }
        };
        return tls.accept(socket, failed).await;
    }
    report(&"it does not speak TLS");
    let (mut link, message) = (Link::new(socket, 0), "this server takes only TLS".into());
    let count = Count { connections: 0, weight: NonZeroU32::MIN, ramp: 100, revision: 0 };
    link.send(Frame::Refusal { reason: Reason::Tls, count, message }).await.ok()?;
    let _ = link.linger().await;
    None
}
