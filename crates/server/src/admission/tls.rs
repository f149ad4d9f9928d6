//! TLS, which comes before the hello. A peer that fails it learns nothing, not even the count.

use std::fmt::Display;
use std::num::NonZeroU32;

use zklb_balance::Count;
use zklb_log::access::Arrival;
use zklb_log::warn;
use zklb_net::sys::{TcpStream, Transport};
use zklb_net::tls::{ServerTls, is_tls_fault};
use zklb_registry::Protocol;
use zklb_wire::{Frame, Link, Reason};

use crate::builder::Builder;
use crate::state::State;

/// The first byte of a TLS connection. The first byte of a hello is 0.
const HANDSHAKE_RECORD: u8 = 22;

/// Runs the TLS handshake if the server requires TLS. Returns `None` once the peer has been refused and has gone. The
/// caller bounds the wait.
pub(crate) async fn secure(
    socket: TcpStream,
    arrival: Arrival,
    state: &State,
) -> Option<Transport> {
    let report = |cause: &dyn Display| {
        warn!("refusing {}: {cause}", arrival.client);
        state.note_refusal(arrival, Reason::Tls);
    };
    match &state.config.tls {
        None => Some(Transport::Plain(socket)),
        Some(tls) => Box::pin(require(tls, socket, &state.config, report)).await,
    }
}

#[cfg_attr(not(zklb_sim), expect(unused_mut, reason = "turmoil's `peek` needs it"))]
async fn require(
    tls: &ServerTls,
    mut socket: TcpStream,
    config: &Builder,
    report: impl Fn(&dyn Display),
) -> Option<Transport> {
    let mut first = [0];
    // A health check that only connects, or a client that abandons its dial, is not worth a warning.
    if socket.peek(&mut first).await.ok()? == 0 {
        return None;
    }
    // A client that sends no hello would not understand a refusal frame, so it gets a TLS alert instead.
    if first == [HANDSHAKE_RECORD] || config.protocol == Protocol::Tcp {
        let failed = |error| {
            if is_tls_fault(&error) {
                report(&error);
            }
        };
        let offered = config.stream_protocol.map_or(&[][..], zklb_protocols::alpn);
        return zklb_net::tls::accept(tls, offered, socket, failed).await;
    }
    report(&"it does not speak TLS");
    let mut link = Link::new(socket, 0);
    let message = "this server takes only TLS".into();
    let count = Count { connections: 0, weight: NonZeroU32::MIN, ramp: 100, revision: 0 };
    link.send(Frame::Refusal { reason: Reason::Tls, count, message }).await.ok()?;
    let _ = link.linger().await;
    None
}
