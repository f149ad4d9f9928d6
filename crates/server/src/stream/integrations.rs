//! Using an [`Acceptor`] where other libraries take a listener. Those libraries never see a request to leave, so their
//! connections move only if the server has a stream protocol.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::acceptor::Acceptor;
use super::counted::Stream;

/// Its items are results, as tonic's `serve_with_incoming` takes them.
impl futures_util::Stream for Acceptor {
    type Item = Result<Stream, Infallible>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll_accept(cx).map(|stream| stream.map(Ok))
    }
}

/// axum's listeners never end, so give it [`Acceptor::closed`] as the signal for its graceful shutdown.
#[cfg(feature = "axum")]
impl axum::serve::Listener for Acceptor {
    type Io = Stream;
    type Addr = std::net::SocketAddr;

    async fn accept(&mut self) -> (Stream, Self::Addr) {
        let Some(stream) = Acceptor::accept(self).await else {
            return std::future::pending().await;
        };
        let peer = stream.peer();
        (stream, peer)
    }

    fn local_addr(&self) -> std::io::Result<Self::Addr> {
        Ok(Acceptor::local_addr(self))
    }
}

/// With this, a request's `remote_addr` works as it does on tonic's own listener.
#[cfg(feature = "tonic")]
impl tonic::transport::server::Connected for Stream {
    type ConnectInfo = tonic::transport::server::TcpConnectInfo;

    fn connect_info(&self) -> Self::ConnectInfo {
        Self::ConnectInfo { local_addr: self.local_addr(), remote_addr: Some(self.peer()) }
    }
}
