//! Connecting to whichever of a name's addresses answers first, as in
//! [Happy Eyeballs](https://www.rfc-editor.org/rfc/rfc8305). The address that answered is tried first the next time.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use futures_util::{FutureExt, TryFutureExt};
use rustix::io::Errno;
use tokio::time::timeout;

use crate::address::Address;
use crate::resolver::{LookupError, SYSTEM, resolve};
use crate::sys::TcpStream;

/// When a dial has been unanswered for this long, the next address is dialled as well.
const STAGGER: Duration = Duration::from_millis(150);

/// The limit on a lookup. It is below the usual limits on a dial, so that a silent name server is not mistaken for a
/// silent host. The lookup goes on, and its answer serves the next dial.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(800);

/// Opens a TCP connection to `address`. The caller sets the time limit.
pub async fn connect(address: &Address) -> io::Result<TcpStream> {
    connect_with(address, TcpStream::connect).await
}

/// Connects to `address` as [`connect`] does, with `dial` making each connection to one IP address.
pub async fn connect_with<T, Dial: Future<Output = io::Result<T>>>(
    address: &Address,
    dial: impl Fn(SocketAddr) -> Dial,
) -> io::Result<T> {
    if let Some(ip) = address.host().ip() {
        return dial((ip, address.port()).into()).await;
    }
    // Boxed, so that the dial of an IP address does not carry this state.
    Box::pin(async {
        let unanswered = |_| io::Error::other(LookupError::Unanswered(address.host().clone()));
        let targets = timeout(LOOKUP_TIMEOUT, resolve(address)).await.map_err(unanswered)??;
        let (reached, connection) = first_to_answer(&targets, dial).await?;
        if targets.first() != Some(&reached) {
            SYSTEM.prefer(address.host(), reached.ip());
        }
        Ok(connection)
    })
    .await
}

async fn first_to_answer<T, Dial: Future<Output = io::Result<T>>>(
    targets: &[SocketAddr],
    dial: impl Fn(SocketAddr) -> Dial,
) -> io::Result<(SocketAddr, T)> {
    let mut waiting = targets.iter();
    let mut dials = FuturesUnordered::new();
    let mut failure = None;
    loop {
        dials.extend(waiting.next().map(|&target| dial(target).map_ok(move |it| (target, it))));
        let outcome = match waiting.len() {
            0 => dials.next().map(Ok).await,
            _ => timeout(STAGGER, dials.next()).await,
        };
        match outcome {
            Ok(Some(Ok(connected))) => return Ok(connected),
            // A local fault, such as having no IPv6, must not hide what the host answered at another address.
            Ok(Some(Err(error))) => {
                failure = failure.filter(|earlier| !is_local_fault(earlier)).or(Some(error));
            }
            Ok(None) => return Err(failure.unwrap_or(ErrorKind::NotFound.into())),
            Err(_silent) => {}
        }
    }
}

/// Whether a dial failed because of this machine or its name server. Such a failure says nothing about the host.
pub fn is_local_fault(error: &io::Error) -> bool {
    use Errno as E;
    let lookup = error.get_ref().and_then(|inner| inner.downcast_ref());
    let has_no_way_out = matches!(
        Errno::from_io_error(error),
        Some(
            E::ADDRNOTAVAIL | E::ADDRINUSE | E::AFNOSUPPORT | E::NETDOWN | E::NETUNREACH | E::PERM
        )
    );
    is_shortage(error) || has_no_way_out || matches!(lookup, Some(LookupError::Unanswered(_)))
}

/// Whether a dial failed for lack of descriptors or memory, as a dial of any other host would.
pub fn is_shortage(error: &io::Error) -> bool {
    use Errno as E;
    matches!(Errno::from_io_error(error), Some(E::MFILE | E::NFILE | E::NOMEM | E::NOBUFS))
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::Instant;

    use super::*;

    const SILENT: u16 = 1;
    const REFUSES: u16 = 2;
    const NO_ROUTE: u16 = 3;
    const ACCEPTS: u16 = 4;

    /// The outcome of dialling addresses that behave as their ports say, and the time that it took.
    async fn race(ports: &[u16]) -> (io::Result<u16>, Duration) {
        let targets = Vec::from_iter(ports.iter().map(|port| SocketAddr::from(([0; 4], *port))));
        let dial = async |target: SocketAddr| match target.port() {
            SILENT => pending().await,
            REFUSES => Err(Errno::CONNREFUSED.into()),
            NO_ROUTE => Err(Errno::NETUNREACH.into()),
            _ => Ok(()),
        };
        let began = Instant::now();
        (first_to_answer(&targets, dial).await.map(|(reached, ())| reached.port()), began.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_address_costs_a_moment_and_a_failed_one_nothing() {
        let (reached, took) = race(&[SILENT, REFUSES, SILENT, NO_ROUTE, ACCEPTS]).await;
        assert_eq!((reached.unwrap(), took), (ACCEPTS, STAGGER * 2));
    }

    #[tokio::test(start_paused = true)]
    async fn the_fault_is_local_only_if_it_is_for_every_address() {
        for (ports, is_local) in
            [([REFUSES, NO_ROUTE], false), ([NO_ROUTE, REFUSES], false), ([NO_ROUTE; 2], true)]
        {
            assert_eq!(is_local_fault(&race(&ports).await.0.unwrap_err()), is_local, "{ports:?}");
        }
    }
}
