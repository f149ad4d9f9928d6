//! A server in the test's own process, with a handler of the test's choosing.

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use zklb_client::Address;
use zklb_server::{Builder, Failure, Handler, Server, Session};

use crate::doubles::peer::true_count;

/// A server that runs until the test ends, unless it is stopped.
pub struct TestServer {
    /// Where it listens.
    pub address: Address,
    /// Stops it, as a signal would.
    pub stop: CancellationToken,
    /// Ends when it has stopped.
    pub task: JoinHandle<()>,
}

impl TestServer {
    /// Starts one with `settings`.
    pub async fn with<H: Handler>(
        settings: Builder,
        new_handler: impl Fn(Session) -> H + Send + Sync + 'static,
    ) -> Self {
        let server = settings.bind(0).await.unwrap();
        let stop = CancellationToken::new();
        let address = server.local_addr().into();
        let task = tokio::spawn(server.serve(new_handler, stop.clone().cancelled_owned()));
        Self { address, stop, task }
    }

    /// Starts one with the default settings, and so with no ZooKeeper.
    pub async fn start<H: Handler>(
        new_handler: impl Fn(Session) -> H + Send + Sync + 'static,
    ) -> Self {
        Self::with(Server::builder(), new_handler).await
    }

    /// Like [`Self::with`], but `new_handler` is async and may refuse the session, as in `Server::serve_with`.
    pub async fn checking<H: Handler, Opening>(
        settings: Builder,
        new_handler: impl Fn(Session) -> Opening + Send + Sync + 'static,
    ) -> Self
    where
        Opening: Future<Output = Result<H, Failure>> + Send + 'static,
    {
        let server = settings.bind(0).await.unwrap();
        let stop = CancellationToken::new();
        let address = server.local_addr().into();
        let task = tokio::spawn(server.serve_with(new_handler, stop.clone().cancelled_owned()));
        Self { address, stop, task }
    }

    /// The number of sessions, as the server itself counts them.
    pub async fn count(&self) -> u32 {
        true_count(self.address.port()).await
    }
}
