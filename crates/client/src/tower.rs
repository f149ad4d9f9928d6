//! `tower::Service` for a client and for a session.

use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tower_service::Service;

use crate::client::Client;
use crate::error::{CallError, ConnectError};
use crate::session::Session;
use crate::session::request::Request;

/// A session is always ready, since the bulkhead queues or rejects. A request is sent when its future is first polled.
impl<R: Into<Request>> Service<R> for Session {
    type Response = Bytes;
    type Error = CallError;
    type Future = BoxFuture<'static, Result<Bytes, CallError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), CallError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: R) -> Self::Future {
        let session = self.clone();
        let request = request.into();
        Box::pin(async move { Self::call(&session, request).await })
    }
}

/// A call opens a session, which makes a client a tower `MakeService`.
impl Service<()> for Client {
    type Response = Session;
    type Error = ConnectError;
    type Future = BoxFuture<'static, Result<Session, ConnectError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ConnectError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (): ()) -> Self::Future {
        let client = self.clone();
        Box::pin(async move { client.connect().await })
    }
}
