//! How a runner's sessions make their requests, on the console and under load.

use zklb_client::{Bytes, CallError, Reply, Request};

#[derive(Clone, Default)]
pub(crate) struct RequestOptions {
    /// Whether a request may run twice.
    pub(crate) idempotent: bool,
    pub(crate) key: Option<String>,
    pub(crate) fallback: Option<Bytes>,
}

/// How a request ended, short of an error.
pub(super) enum Answer {
    Reply(Bytes),
    Fallback(Bytes, CallError),
}

impl RequestOptions {
    pub(super) fn request(&self, payload: impl Into<Bytes>) -> Request {
        if self.idempotent { Request::idempotent(payload) } else { Request::new(payload) }
    }

    pub(super) async fn answer(&self, reply: Reply) -> Result<Answer, CallError> {
        let Some(fallback) = &self.fallback else { return reply.await.map(Answer::Reply) };
        let mut cause = None;
        let fall_back = async |error| {
            cause = Some(error);
            Ok(fallback.clone())
        };
        let payload = reply.or(fall_back).await?;
        Ok(match cause {
            Some(cause) => Answer::Fallback(payload, cause),
            None => Answer::Reply(payload),
        })
    }
}
