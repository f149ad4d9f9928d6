//! Requests, replies and pushes as JSON.

use serde::de::DeserializeOwned;
use zklb_wire::{METHOD_KEY, Method};

use crate::error::CallError;
use crate::session::Session;
use crate::session::events::{Event, Events};
use crate::session::reply_stream::ReplyStream;
use crate::session::request::Request;

impl Session {
    /// Like [`Self::call`], for a request that has a type.
    ///
    /// ```
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// struct Greet(String);
    ///
    /// impl zklb_client::Method for Greet {
    ///     type Reply = String;
    /// }
    ///
    /// # async fn example(session: zklb_client::Session) -> Result<(), zklb_client::CallError> {
    /// let greeting: String = session.invoke(&Greet("world".into())).await?;
    /// # Ok(()) }
    /// ```
    pub async fn invoke<M: Method>(&self, method: &M) -> Result<M::Reply, CallError> {
        self.invoke_with(method, |request| request).await
    }

    /// Like [`Self::invoke`], where `adjust` can give the request a timeout or metadata.
    pub async fn invoke_with<M: Method>(
        &self,
        method: &M,
        adjust: impl FnOnce(Request) -> Request,
    ) -> Result<M::Reply, CallError> {
        parse(&self.call(adjust(request_for(method)?)).await?)
    }

    /// Like [`Self::stream`], for a request that has a type. Each part has the type of its reply.
    pub async fn invoke_stream<M: Method>(
        &self,
        method: &M,
    ) -> Result<ReplyStream<M::Reply>, CallError> {
        self.stream_of(request_for(method)?, |part| parse(&part)).await
    }
}

impl Events {
    /// Like [`Self::recv`], for pushes that are JSON. A push that is no `P` gives [`CallError::BadReply`].
    pub async fn recv_typed<P: DeserializeOwned>(&mut self) -> Option<Result<Event<P>, CallError>> {
        Some(self.recv().await?.try_map(|push| parse(&push)))
    }
}

fn request_for<M: Method>(method: &M) -> Result<Request, CallError> {
    let payload =
        serde_json::to_vec(method).map_err(|error| CallError::Unencodable(error.to_string()))?;
    let request = Request { idempotent: method.is_idempotent(), ..Request::new(payload) };
    Ok(if M::NAME.is_empty() { request } else { request.metadata(METHOD_KEY, M::NAME) })
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, CallError> {
    serde_json::from_slice(json).map_err(|error| CallError::BadReply(error.to_string()))
}
