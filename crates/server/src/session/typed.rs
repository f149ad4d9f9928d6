//! Requests and replies as JSON.

use std::fmt;
use std::marker::PhantomData;

use bytes::Bytes;
use serde::Serialize;
use zklb_wire::Method;

use super::failure::{Failure, Rejection};
use super::handler::Handler;
use super::request::Request;

/// Writes `value` as JSON, for a push that the client reads with `Events::recv_typed`, or for a key's saved state.
pub fn json(value: &impl Serialize) -> serde_json::Result<Bytes> {
    serde_json::to_vec(value).map(Bytes::from)
}

/// The method that `request` carries. A payload that is not that method is a bad request.
pub(super) fn method_of<M: Method>(request: &Request) -> Result<M, Rejection> {
    serde_json::from_slice(request.payload()).map_err(Rejection::bad_request)
}

/// A handler of one [`Method`], made from a closure. A payload that is not that method is a bad request.
///
/// ```
/// use zklb_server::{Method, Request, Typed};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Greet(String);
///
/// impl Method for Greet {
///     type Reply = String;
/// }
///
/// let handler = Typed::new(|Greet(name), _: Request| async move { Ok(format!("hello, {name}")) });
/// ```
pub struct Typed<M, F>(F, PhantomData<fn(M)>);

impl<M: Method, F> Typed<M, F> {
    /// `handle` also gets the request as it came, for its id, metadata and cancellation.
    pub fn new<Reply>(handle: F) -> Self
    where
        F: FnMut(M, Request) -> Reply,
        Reply: Future<Output = Result<M::Reply, Failure>>,
    {
        Self(handle, PhantomData)
    }
}

impl<M, F, Reply> Handler for Typed<M, F>
where
    M: Method + 'static,
    F: FnMut(M, Request) -> Reply + Send + 'static,
    Reply: Future<Output = Result<M::Reply, Failure>> + Send,
{
    fn handle(&mut self, request: Request) -> impl Future<Output = Result<Bytes, Failure>> + Send {
        let reply = method_of(&request).map(|method| self.0(method, request));
        async move { Ok(json(&reply?.await?)?) }
    }
}

impl<M, F: Clone> Clone for Typed<M, F> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<M, F> fmt::Debug for Typed<M, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Typed").finish_non_exhaustive()
    }
}
