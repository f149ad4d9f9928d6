//! One health check, on a connection of its own.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, timeout_at};
use zklb_net::sys::half_open;
use zklb_net::{connect_with, is_local, is_local_fault};
use zklb_registry::Address;

use crate::health::Check;
use crate::health::mismatch;

const MAX_ANSWER: usize = 16 * 1024;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ProbeError {
    #[error(transparent)]
    Connect(io::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("no answer within {0:?}")]
    Silent(Duration),
    #[error("it hung up without an answer")]
    HungUp,
    /// The answer was wrong. The description is safe to log.
    #[error("{0}")]
    Wrong(String),
}

impl ProbeError {
    /// Whether the fault is this machine's, so that the check says nothing about the program. A missing route or a
    /// firewall does not count as such: a forwarder that cannot reach its program cannot serve, and must withdraw.
    pub(crate) fn is_inconclusive(&self) -> bool {
        use ErrorKind::{NetworkDown, NetworkUnreachable, PermissionDenied};
        matches!(self, Self::Connect(error) if is_local_fault(error)
            && !matches!(error.kind(), NetworkDown | NetworkUnreachable | PermissionDenied))
    }
}

#[derive(Debug)]
pub(crate) struct Prober {
    pub(crate) program: Address,
    /// The program's own address, if `program` may be that of a proxy which accepts connections in its place.
    behind: Option<Address>,
    /// What every connection to the program must begin with.
    preamble: Bytes,
    /// The local port of the latest probe, so that an observer can leave the probe out of its count. It is set before
    /// the probe connects.
    port: Arc<Mutex<Option<u16>>>,
}

impl Prober {
    pub(crate) fn new(program: Address, preamble: Bytes) -> Self {
        Self { program, behind: None, preamble, port: Arc::default() }
    }

    /// A prober of the same program at its `advertised` address. The two report the same [port](Self::port).
    pub(crate) fn through(&self, advertised: Address) -> Self {
        let is_own_ip = advertised.host().ip().is_some_and(|ip| is_local(ip).unwrap_or(false));
        let is_direct =
            advertised == self.program || is_own_ip && advertised.port() == self.program.port();
        Self {
            program: advertised,
            behind: (!is_direct).then(|| self.program.clone()),
            preamble: self.preamble.clone(),
            port: self.port.clone(),
        }
    }

    pub(crate) fn port(&self) -> Option<u16> {
        *self.port.lock()
    }

    pub(crate) async fn probe(&self, check: &Check) -> Result<(), ProbeError> {
        let deadline = Instant::now() + check.timeout;
        if check.send.is_empty() && check.expect.is_empty() {
            if let Some(behind) = &self.behind {
                Self::connect(behind, deadline, check, half_open).await?;
            }
            return Self::connect(&self.program, deadline, check, half_open).await;
        }
        let mut stream =
            Self::connect(&self.program, deadline, check, |address| self.dial(address)).await?;
        let mut answer = Vec::new();
        let exchange = async {
            stream.write_all_buf(&mut Buf::chain(&self.preamble[..], &check.send[..])).await?;
            while !contains(&answer, &check.expect) {
                let room = MAX_ANSWER - answer.len();
                answer.reserve(room);
                if stream.read_buf(&mut (&mut answer).limit(room)).await? == 0 {
                    return Err(ProbeError::HungUp);
                }
            }
            Ok(())
        };
        match timeout_at(deadline, exchange).await.unwrap_or(Err(ProbeError::Silent(check.timeout)))
        {
            Err(_) if !answer.is_empty() => {
                Err(ProbeError::Wrong(mismatch::describe(&answer, check)))
            }
            outcome => outcome,
        }
    }

    async fn connect<T, Dial: Future<Output = io::Result<T>>>(
        target: &Address,
        deadline: Instant,
        check: &Check,
        dial: impl Fn(SocketAddr) -> Dial,
    ) -> Result<T, ProbeError> {
        let late = |_| {
            Err(io::Error::new(
                ErrorKind::TimedOut,
                format!("no connection within {:?}", check.timeout),
            ))
        };
        let connected = timeout_at(deadline, connect_with(target, dial)).await;
        connected.unwrap_or_else(late).map_err(ProbeError::Connect)
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let (socket, any) = match address {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, SocketAddr::from(([0; 4], 0))),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, SocketAddr::from(([0; 16], 0))),
        };
        socket.bind(any)?;
        *self.port.lock() = Some(socket.local_addr()?.port());
        socket.connect(address).await
    }
}

/// Whether `answer` contains `expected`. If nothing is expected, any answer of at least one byte does.
fn contains(answer: &[u8], expected: &[u8]) -> bool {
    answer.windows(expected.len().max(1)).any(|window| window.starts_with(expected))
}
