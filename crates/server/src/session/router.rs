//! Several typed methods behind one handler.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};
use zklb_wire::{METHOD_KEY, Method};

use super::failure::{Failure, Rejection};
use super::handler::Handler;
use super::request::Request;
use super::typed::{json, method_of};

type Route<S> = Arc<dyn Fn(S, Request) -> BoxFuture<'static, Result<Bytes, Failure>> + Send + Sync>;

/// Sends each typed request to the function of its [`Method`]. A function gets a clone of the session's context `S`,
/// and may return any error, anyhow's included.
///
/// ```
/// use zklb_server::{Failure, Method, Request, Router};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Greet;
///
/// impl Method for Greet {
///     const NAME: &str = "greet";
///     type Reply = String;
/// }
///
/// async fn greet(user: String, _: Greet, _: Request) -> Result<String, Failure> {
///     Ok(format!("hello, {user}"))
/// }
///
/// let router = Router::new().route(greet);
/// let handler = router.with("guest".to_owned());
/// ```
#[must_use]
pub struct Router<S>(Arc<BTreeMap<&'static str, Route<S>>>);

/// The handler of one session, as [`Router::with`] makes it.
#[derive(Clone, Debug)]
pub struct Routed<S>(Router<S>, S);

impl<S: Clone + Send + 'static> Router<S> {
    /// A router with no methods.
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Has `handle` answer the method `M`, in place of any earlier function for its name. It does not compile if `M`
    /// has no name.
    pub fn route<M: Method, E: Into<Failure>, Reply>(
        self,
        handle: impl Fn(S, M, Request) -> Reply + Send + Sync + 'static,
    ) -> Self
    where
        Reply: Future<Output = Result<M::Reply, E>> + Send + 'static,
    {
        self.add::<M>(Arc::new(move |context, request| {
            let reply = method_of(&request).map(|method| handle(context, method, request));
            async move { Ok(json(&reply?.await.map_err(Into::into)?)?) }.boxed()
        }))
    }

    /// Like [`Self::route`], for a method whose reply is a [stream](Request::stream) of `M::Reply`.
    pub fn route_stream<M: Method, E: Into<Failure>, Parts, Reply>(
        self,
        handle: impl Fn(S, M, Request) -> Reply + Send + Sync + 'static,
    ) -> Self
    where
        Reply: Future<Output = Result<Parts, E>> + Send + 'static,
        Parts: Stream<Item = Result<M::Reply, E>> + Send + 'static,
    {
        self.add::<M>(Arc::new(move |context, request| {
            let reply = method_of(&request).map(|method| handle(context, method, request.clone()));
            let answer = async move {
                let parts = reply?.await.map_err(Into::into)?;
                request
                    .stream(parts.map(|part| Ok::<_, Failure>(json(&part.map_err(Into::into)?)?)))
            };
            answer.boxed()
        }))
    }

    /// The handler for one session, whose functions get `context`.
    pub fn with(&self, context: S) -> Routed<S> {
        Routed(self.clone(), context)
    }

    fn add<M: Method>(mut self, route: Route<S>) -> Self {
        const { assert!(!M::NAME.is_empty(), "a method of a router needs a NAME") };
        Arc::make_mut(&mut self.0).insert(M::NAME, route);
        self
    }
}

impl<S: Clone + Send + 'static> Handler for Routed<S> {
    async fn handle(&mut self, request: Request) -> Result<Bytes, Failure> {
        let Self(Router(routes), context) = self;
        let unnamed =
            || Rejection::bad_request("the request names no method, as a typed call does");
        let name = request.metadata(METHOD_KEY).ok_or_else(unnamed)?;
        let unknown = || Rejection::BadRequest(format!("there is no method {name:?}"));
        routes.get(name).ok_or_else(unknown)?(context.clone(), request).await
    }
}

impl<S: Clone + Send + 'static> Default for Router<S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Clone for Router<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for Router<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
