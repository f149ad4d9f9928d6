//! One health check, on a connection of its own.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Instant, timeout_at};
use zklb_net::sys::half_open;
use zklb_net::{connect_with, is_local};
use zklb_protocols::database::Report;
use zklb_protocols::{StreamProtocol, is_database};
use zklb_registry::Address;

use super::error::ProbeError;
use super::http::{self, Version};
use super::{Check, CheckUrl, Method, command, exchange, mqtt};

#[derive(Debug)]
pub(crate) struct Prober {
    pub(crate) program: Address,
    /// The program's own address, if `program` may be that of a proxy which accepts connections in its place.
    behind: Option<Address>,
    protocol: Option<StreamProtocol>,
    /// What every connection to the program must begin with.
    preamble: Bytes,
    traces: Arc<Traces>,
}

/// What lets an observer leave the checks' connections out of its count.
#[derive(Debug, Default)]
pub(crate) struct Traces {
    /// The local port of the latest check's connection. It is set before that connects.
    pub(crate) port: Mutex<Option<u16>>,
    /// Held while a check's command runs, whose connections cannot be told from those of clients.
    pub(crate) command: tokio::sync::Mutex<()>,
    /// How many connections a database has from its replicas and its failover manager.
    pub(crate) own_connections: AtomicU32,
}

impl Prober {
    pub(crate) fn new(program: Address, protocol: Option<StreamProtocol>, preamble: Bytes) -> Self {
        Self { program, behind: None, protocol, preamble, traces: Arc::default() }
    }

    /// A prober of the same program at its `advertised` address. The two leave the same [traces](Self::traces).
    pub(crate) fn through(&self, advertised: Address) -> Self {
        let is_own_ip = advertised.host().ip().is_some_and(|ip| is_local(ip).unwrap_or(false));
        let is_direct =
            advertised == self.program || is_own_ip && advertised.port() == self.program.port();
        Self {
            program: advertised,
            behind: (!is_direct).then(|| self.program.clone()),
            protocol: self.protocol,
            preamble: self.preamble.clone(),
            traces: self.traces.clone(),
        }
    }

    pub(crate) fn traces(&self) -> &Traces {
        &self.traces
    }

    /// The protocol of the program, if that is a database.
    pub(super) fn database(&self) -> Option<StreamProtocol> {
        self.protocol.filter(|it| is_database(*it))
    }

    /// Makes one check. A database is logged in to whatever the method, since only that tells its role.
    pub(super) async fn probe(&self, check: &Check) -> Result<Option<Report>, ProbeError> {
        let attempt = Attempt { prober: self, check, deadline: Instant::now() + check.timeout };
        let Some(protocol) = self.database() else {
            return self.apply_method(attempt).await.map(|()| None);
        };
        let report = attempt
            .in_time(check.database.log_in(attempt.open().await?, &self.program, protocol))
            .await?;
        self.traces.own_connections.store(report.own_connections, Ordering::Relaxed);
        if !matches!(check.method, Method::ByProtocol | Method::Tcp) {
            self.apply_method(attempt).await?;
        }
        Ok(Some(report))
    }

    async fn apply_method(&self, attempt: Attempt<'_>) -> Result<(), ProbeError> {
        let check = attempt.check;
        match (&check.method, self.protocol) {
            (Method::Exchange { send, expect }, _) if !send.is_empty() || !expect.is_empty() => {
                let outcome =
                    exchange::check(attempt.open().await?, send, expect, attempt.deadline);
                outcome.await.unwrap_or(Err(ProbeError::Silent(check.timeout)))
            }
            (Method::Http(url), _) => attempt.get(url).await,
            (Method::Command(text), _) => attempt.run(text).await,
            (Method::ByProtocol, Some(protocol)) => attempt.speak(protocol).await,
            _ => attempt.check_port().await,
        }
    }

    /// Whether a healthy program may leave the `check` unanswered. Many WebSocket servers answer only an upgrade, and a
    /// check that asked for one would open a session in the application.
    pub(super) fn may_be_ignored(&self, check: &Check) -> bool {
        check.method == Method::ByProtocol && self.protocol == Some(StreamProtocol::WebSocket)
    }

    /// Reads the page at `url`, within the timeout of a `check`.
    pub(super) async fn fetch(&self, check: &Check, url: &CheckUrl) -> Result<Bytes, ProbeError> {
        let attempt = Attempt { prober: self, check, deadline: Instant::now() + check.timeout };
        let server = url.server(self.own_address());
        let stream = attempt.open_to(&server).await?;
        attempt.in_time(http::fetch(stream, &server, url.path.as_str())).await
    }

    fn is_program(&self, server: &Address) -> bool {
        let own = self.own_address();
        server.port() == own.port() && (server == own || server.host().is_loopback())
    }

    /// The program's address on this side of any proxy.
    fn own_address(&self) -> &Address {
        self.behind.as_ref().unwrap_or(&self.program)
    }

    /// The version of HTTP that the program speaks on its own port.
    fn http_version(&self) -> Version {
        match self.protocol {
            Some(StreamProtocol::Grpc | StreamProtocol::Http2) => Version::Http2,
            _ => Version::Http1,
        }
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let (socket, any) = match address {
            SocketAddr::V4(_) => (TcpSocket::new_v4()?, SocketAddr::from(([0; 4], 0))),
            SocketAddr::V6(_) => (TcpSocket::new_v6()?, SocketAddr::from(([0; 16], 0))),
        };
        socket.bind(any)?;
        *self.traces.port.lock() = Some(socket.local_addr()?.port());
        socket.connect(address).await
    }
}

/// One check that is under way.
struct Attempt<'a> {
    prober: &'a Prober,
    check: &'a Check,
    deadline: Instant,
}

impl Attempt<'_> {
    async fn check_port(&self) -> Result<(), ProbeError> {
        for address in self.prober.behind.iter().chain([&self.prober.program]) {
            self.connect(address, half_open).await.map_err(ProbeError::Connect)?;
        }
        Ok(())
    }

    async fn speak(&self, protocol: StreamProtocol) -> Result<(), ProbeError> {
        let stream = self.open().await?;
        let program = &self.prober.program;
        match protocol {
            StreamProtocol::Grpc => self.in_time(http::check_grpc(stream, program)).await,
            StreamProtocol::Mqtt => self.in_time(mqtt::check(stream)).await,
            _ => {
                let status = http::get(stream, self.prober.http_version(), program, "/");
                http::require_available(self.in_time(status).await?)
            }
        }
    }

    async fn get(&self, url: &CheckUrl) -> Result<(), ProbeError> {
        let server = url.server(self.prober.own_address());
        let mut version = self.prober.http_version();
        if !self.prober.is_program(&server) {
            self.check_port().await?;
            version = Version::Http1;
        }
        let stream = self.open_to(&server).await?;
        http::require_success(
            self.in_time(http::get(stream, version, &server, url.path.as_str())).await?,
        )
    }

    /// Opens a connection to the `server` that a URL names, which may be the program itself.
    async fn open_to(&self, server: &Address) -> Result<TcpStream, ProbeError> {
        if self.prober.is_program(server) {
            return self.open().await;
        }
        let stream = self.connect(server, |address| self.prober.dial(address)).await;
        stream.map_err(|error| ProbeError::HealthPort(server.port(), error))
    }

    async fn run(&self, text: &str) -> Result<(), ProbeError> {
        self.check_port().await?;
        let _running = self.prober.traces.command.lock().await;
        self.in_time(command::check(text, self.prober.own_address())).await
    }

    /// Opens a connection to the program, and sends any preamble.
    async fn open(&self) -> Result<TcpStream, ProbeError> {
        let Prober { program, preamble, .. } = self.prober;
        let connected = self.connect(program, |address| self.prober.dial(address)).await;
        let mut stream = connected.map_err(ProbeError::Connect)?;
        stream.set_nodelay(true)?;
        stream.write_all(preamble).await?;
        Ok(stream)
    }

    async fn connect<T, Dial: Future<Output = io::Result<T>>>(
        &self,
        target: &Address,
        dial: impl Fn(SocketAddr) -> Dial,
    ) -> io::Result<T> {
        let late = |_| {
            let message = format!("no connection within {:?}", self.check.timeout);
            Err(io::Error::new(ErrorKind::TimedOut, message))
        };
        timeout_at(self.deadline, connect_with(target, dial)).await.unwrap_or_else(late)
    }

    async fn in_time<T>(
        &self,
        step: impl Future<Output = Result<T, ProbeError>>,
    ) -> Result<T, ProbeError> {
        timeout_at(self.deadline, step).await.unwrap_or(Err(ProbeError::Silent(self.check.timeout)))
    }
}
