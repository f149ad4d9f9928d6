//! The PROXY header, by which a balancer in front names its client. Either version is read.

use proxy_header::{Error, ParseConfig, ProxiedAddress, ProxyHeader};
use tokio::io::AsyncReadExt;
use zklb_log::access::Arrival;
use zklb_log::warn;
use zklb_net::sys::TcpStream;
use zklb_wire::Reason;

use crate::state::State;

/// More than any header without a certificate in it takes.
const MAX_HEADER: usize = 4096;

/// Takes the header off `socket`, and no byte more. It names no client for the balancer's own checks. `None` if
/// there is no header. The caller bounds the wait.
pub(super) async fn read(
    socket: &mut TcpStream,
    arrival: Arrival,
    state: &State,
) -> Option<Option<ProxiedAddress>> {
    let config = ParseConfig { include_tlvs: false, ..ParseConfig::default() };
    let mut buffer = vec![0; MAX_HEADER];
    let mut taken = 0;
    loop {
        // A check that only connects is nothing to report.
        let seen = taken + socket.peek(&mut buffer[taken..]).await.ok().filter(|seen| *seen > 0)?;
        let (named, end) = match ProxyHeader::parse(&buffer[..seen], config) {
            Ok((header, length)) => (Some(header.proxied_address().cloned()), length),
            Err(Error::BufferTooShort) if seen < MAX_HEADER => (None, seen),
            Err(_) => {
                warn!(
                    "refusing {}: its connection does not begin with a PROXY header of up to 4 KiB",
                    arrival.client
                );
                state.note_refusal(arrival, Reason::BadHello);
                return None;
            }
        };
        socket.read_exact(buffer.get_mut(taken..end)?).await.ok()?;
        if named.is_some() {
            return named;
        }
        taken = end;
    }
}
