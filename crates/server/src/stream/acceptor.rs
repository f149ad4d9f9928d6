//! The [`Acceptor`], which takes the place of an application's `TcpListener`.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use zklb_net::sys::{self, DescriptorBudget, TcpListener};
use zklb_registry::Protocol;

use super::admit;
use super::counted::Stream;
use super::handler::{AdmittedStream, StreamHandler};
use crate::builder::Builder;
use crate::builder::validation::SettingGroup;
use crate::error::BindError;
use crate::lifecycle::drain_delay;
use crate::lifecycle::endpoint::Endpoint;
use crate::monitor::Monitor;
use crate::state::State;
use crate::state::status::DRAIN_NOTICE;
use crate::state::work::WorkReporter;

/// How many streams may wait in the queue for [`Acceptor::accept`]. Any more wait in their own tasks.
const QUEUE: usize = 64;

/// Accepts ordinary TCP or TLS connections, and publishes how many it has so that clients can balance them.
///
/// It takes the place of a `TcpListener`. Clients reach it through a `zklb_client::Connector` or a listener
/// sidecar, and one that dials it directly is counted too.
///
/// ```no_run
/// use zklb_server::{Acceptor, Server, Service, stop_signal};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let settings = Server::builder().register(Service::new("127.0.0.1:2181", "echo")?);
/// let mut acceptor = Acceptor::bind(settings, 18080).await?;
/// acceptor.stop_on(stop_signal()?);
/// while let Some(stream) = acceptor.accept().await {
///     tokio::spawn(async move {
///         let asked_to_leave = stream.asked_to_leave();
///         let (mut input, mut output) = tokio::io::split(stream);
///         tokio::select! {
///             _ = tokio::io::copy(&mut input, &mut output) => {}
///             () = asked_to_leave => {}
///         }
///     });
/// }
/// # Ok(()) }
/// ```
///
/// Of the [`Builder`]'s settings, those for frames and requests are errors, and the hello timeout bounds
/// the handshake of TLS. A connection is reset if it comes at the cap, to a standby, or over half a second into
/// a drain. Clients that follow the record rarely make one.
///
/// Dropping it closes its port at once. Its streams then drain as after [`Self::stop_on`], for as long as the
/// runtime lasts.
#[derive(Debug)]
pub struct Acceptor {
    local_addr: SocketAddr,
    state: Arc<State>,
    streams: mpsc::Receiver<Stream>,
    /// Taken by the first accept, so that no client is sent to an application that is not yet accepting.
    unstarted: Option<Unstarted>,
    /// The task that the first accept starts, until it is seen to have ended.
    task: Option<JoinHandle<()>>,
    stop: DropGuard,
    closed: CancellationToken,
    stopped: CancellationToken,
}

#[derive(Debug)]
struct Unstarted {
    endpoint: Endpoint,
    streams: mpsc::Sender<Stream>,
    closed: DropGuard,
    stopped: DropGuard,
}

impl Acceptor {
    /// Listens on `port`, or on a free one if it is 0. Does not wait for ZooKeeper.
    pub async fn bind(settings: Builder, port: u16) -> Result<Self, BindError> {
        let budget = DescriptorBudget::for_server().map_err(BindError::Descriptors)?;
        Ok(Self::new(Endpoint::bind(Self::configure(settings)?, port, budget).await?))
    }

    /// Uses a socket that is already listening, such as one from systemd, and turns Nagle's algorithm off on it. Needs
    /// a tokio runtime.
    pub fn from_listener(settings: Builder, listener: TcpListener) -> Result<Self, BindError> {
        let config = Self::configure(settings)?;
        if config.ip.is_some_and(|ip| listener.local_addr().is_ok_and(|it| it.ip() != ip)) {
            return Err(BindError::Unused { setting: "ip", reason: "the socket is bound already" });
        }
        let budget = DescriptorBudget::for_server().map_err(BindError::Descriptors)?;
        let endpoint =
            sys::set_nodelay(&listener).and_then(|()| Endpoint::new(config, listener, budget));
        Ok(Self::new(endpoint.map_err(BindError::Listener)?))
    }

    fn configure(settings: Builder) -> Result<Builder, BindError> {
        let config = Builder { protocol: Protocol::Tcp, ..settings };
        config.validate()?;
        if config.stream_protocol.is_none() {
            config.reject(SettingGroup::LossyMoves, "it needs a stream_protocol")?;
        }
        Ok(config)
    }

    fn new(endpoint: Endpoint) -> Self {
        let (sender, streams) = mpsc::channel(QUEUE);
        let closed = CancellationToken::new();
        let stopped = CancellationToken::new();
        Self {
            local_addr: endpoint.local_addr,
            state: endpoint.state.clone(),
            streams,
            unstarted: Some(Unstarted {
                endpoint,
                streams: sender,
                closed: closed.clone().drop_guard(),
                stopped: stopped.clone().drop_guard(),
            }),
            stop: CancellationToken::new().drop_guard(),
            task: None,
            closed,
            stopped,
        }
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// The server's metrics and readiness, in which a stream is a session. It counts nothing unless this is called.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.state.clone())
    }

    /// Lets the program report its own figure of work.
    pub fn work_reporter(&self) -> WorkReporter {
        WorkReporter::new(self.state.clone())
    }

    /// The next stream, or `None` once it has [stopped](Self::stopped). The first call registers the server.
    /// Safe to cancel.
    pub async fn accept(&mut self) -> Option<Stream> {
        poll_fn(|cx| self.poll_accept(cx)).await
    }

    /// Stops the acceptor when `stop` completes. Needs a tokio runtime.
    ///
    /// Its record then says that it drains, and half a second after any [drain delay](Builder::drain_delay) its port
    /// closes. Its streams are [asked to leave](Stream::asked_to_leave), and those that are left at the drain timeout
    /// are cut off. It deregisters last. An active/standby leader cuts its streams as its port closes, because a
    /// standby is waiting.
    ///
    /// Nothing happens before the first accept.
    pub fn stop_on(&self, stop: impl Future<Output = ()> + Send + 'static) {
        let token = self.stop.token().clone();
        sys::spawn(async move {
            token.run_until_cancelled(stop).await;
            token.cancel();
        });
    }

    /// A future that completes when a stop has closed its port. That is the moment for a library that has taken the
    /// acceptor to begin its own graceful shutdown.
    pub fn closed(&self) -> impl Future<Output = ()> + Send + use<> {
        self.closed.clone().cancelled_owned()
    }

    /// A future that completes once it has drained and deregistered. Where a library has taken the acceptor,
    /// await this before the process exits.
    pub fn stopped(&self) -> impl Future<Output = ()> + Send + use<> {
        self.stopped.clone().cancelled_owned()
    }

    pub(super) fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Option<Stream>> {
        if let Some(unstarted) = self.unstarted.take() {
            self.task = Some(sys::spawn(unstarted.run(self.stop.token().clone()).boxed()));
        }
        let stream = ready!(self.streams.poll_recv(cx));
        if let (None, Some(task)) = (&stream, &mut self.task) {
            let outcome = ready!(task.poll_unpin(cx));
            self.task = None;
            if let Err(Ok(panic)) = outcome.map_err(|error| error.try_into_panic()) {
                resume_unwind(panic);
            }
        }
        Poll::Ready(stream)
    }
}

impl Unstarted {
    async fn run(self, stop: CancellationToken) {
        let Self { endpoint, streams, closed, stopped: _stopped } = self;
        let state = endpoint.state.clone();
        let close_port = async {
            let _closed = closed;
            stop.cancelled().await;
            drain_delay::announce_stop(&state).await;
            // A client that sends no hello takes an open connection for a welcome, and closing the port would reset one
            // that is still in the kernel's backlog. So the port stays open until clients have had time to read the
            // record.
            state.begin_stop();
            let _ =
                timeout(DRAIN_NOTICE.min(state.settings().drain_timeout), streams.closed()).await;
        };
        let handler = Arc::new(Enqueue(streams.clone()));
        let serve = |incoming| admit::run(incoming, state.clone(), handler.clone());
        endpoint.run(serve, close_port).await;
    }
}

/// Puts each admitted stream in the queue that [`Acceptor::accept`] reads.
struct Enqueue(mpsc::Sender<Stream>);

impl StreamHandler for Enqueue {
    type Prepared = ();

    async fn prepare(&self) -> io::Result<()> {
        Ok(())
    }

    async fn serve(&self, admitted: AdmittedStream, (): ()) {
        let AdmittedStream { guard, transport, origin, .. } = admitted;
        // If the acceptor has been dropped, so is the stream.
        let _ = self.0.send(Stream::new(transport, origin.source, guard)).await;
    }
}
