//! Requests and replies as JSON.

use zklb_wire::Method;

use crate::error::CallError;
use crate::session::Session;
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
        let payload = serde_json::to_vec(method)
            .map_err(|error| CallError::Unencodable(error.to_string()))?;
        let request = Request { idempotent: method.is_idempotent(), ..Request::new(payload) };
        let reply = self.call(adjust(request)).await?;
        serde_json::from_slice(&reply).map_err(|error| CallError::BadReply(error.to_string()))
    }
}
