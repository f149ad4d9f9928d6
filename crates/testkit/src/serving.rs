//! A server in the test's own process, with a handler of the test's choosing.

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use zklb_client::Address;
use zklb_server::{Builder, Handler, Server, Session};

/// It serves until the test ends, unless it is stopped.
pub struct Serving {
    /// Where it listens.
    pub address: Address,
    /// Stops it, as a signal would.
    pub stop: CancellationToken,
    /// Ends when it has stopped.
    pub task: JoinHandle<()>,
}

impl Serving {
    /// Starts one with `settings`.
    pub async fn with<H: Handler>(
        settings: Builder,
        new_handler: impl Fn(Session) -> H + Send + Sync + 'static,
    ) -> Self {
        let (server, stop) = (settings.bind(0).await.unwrap(), CancellationToken::new());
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
}
