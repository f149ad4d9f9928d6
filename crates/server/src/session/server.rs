//! A server of framed sessions.

use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;

use zklb_net::sys::DescriptorBudget;

use crate::admission::handshake::Setup;
use crate::builder::Builder;
use crate::error::BindError;
use crate::lifecycle::endpoint::Endpoint;
use crate::monitor::Monitor;
use crate::session::failure::Failure;
use crate::session::handler::Handler;
use crate::session::{Session, opening};
use crate::state::work::WorkReporter;

/// A server that listens, and is about to [`serve`](Self::serve).
#[derive(Debug)]
pub struct Server(pub(crate) Endpoint);

impl Builder {
    /// Listens on `port`, or on a free one if it is 0. Does not wait for ZooKeeper.
    pub async fn bind(self, port: u16) -> Result<Server, BindError> {
        let budget = DescriptorBudget::for_server().map_err(BindError::Descriptors)?;
        self.validate()?;
        Endpoint::bind(self, port, budget).await.map(Server)
    }
}

impl Server {
    /// The default settings.
    pub fn builder() -> Builder {
        Builder::new()
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr
    }

    /// The server's metrics and readiness. It counts and times nothing unless this is called.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(self.0.state.clone())
    }

    /// Lets the program report its own figure of work.
    pub fn work_reporter(&self) -> WorkReporter {
        WorkReporter::new(self.0.state.clone())
    }

    /// Registers, and serves each session with a handler from `new_handler`, until `stop` completes.
    ///
    /// It then admits nobody, and moves its sessions to other servers. Those that have found none after
    /// half the drain timeout get their replies and a goodbye. No request begins in its last quarter: clients
    /// send those to the next server. It deregisters last.
    ///
    /// Dropping the future cuts the sessions off, and gives up the record and any leadership.
    ///
    /// If a welcome is late, its client may have gone to another server. So a session can briefly have a second
    /// handler, which gets no request and is dropped.
    pub async fn serve<H: Handler>(
        self,
        new_handler: impl Fn(Session) -> H + Send + Sync + 'static,
        stop: impl Future<Output = ()>,
    ) {
        self.run(move |session| ready(Ok(new_handler(session))), Setup::Quick, stop).await;
    }

    /// Like [`Self::serve`], with a `new_handler` that can wait, and can turn a client away.
    ///
    /// It runs for each server that a session comes to, within the [hello timeout](Builder::hello_timeout). A
    /// [`Denied`](crate::Denied) ends the session. Any other failure is logged, and the client tries another server.
    ///
    /// ```no_run
    /// # use zklb_server::{Denied, Failure, Request, Server, Session};
    /// # async fn user_of(_token: &[u8]) -> Result<Option<String>, Failure> { Ok(None) }
    /// # async fn example(server: Server) {
    /// let log_in = async |session: Session| {
    ///     let token = session.credentials().ok_or(Denied::because("log in first"))?;
    ///     let user = user_of(token).await?.ok_or(Denied::because("the token has expired"))?;
    ///     Ok(move |_: Request| std::future::ready(Ok(user.clone().into())))
    /// };
    /// server.serve_with(log_in, std::future::pending()).await;
    /// # }
    /// ```
    pub async fn serve_with<H: Handler, Opening>(
        self,
        new_handler: impl Fn(Session) -> Opening + Send + Sync + 'static,
        stop: impl Future<Output = ()>,
    ) where
        Opening: Future<Output = Result<H, Failure>> + Send + 'static,
    {
        self.run(new_handler, Setup::Slow, stop).await;
    }

    async fn run<H: Handler, Opening>(
        self,
        new_handler: impl Fn(Session) -> Opening + Send + Sync + 'static,
        setup: Setup,
        stop: impl Future<Output = ()>,
    ) where
        Opening: Future<Output = Result<H, Failure>> + Send + 'static,
    {
        let state = self.0.state.clone();
        let new_handler = Arc::new(new_handler);
        let serve = |incoming| opening::run(incoming, state.clone(), new_handler.clone(), setup);
        self.0.run(serve, stop).await;
    }
}
