//! The errors of handlers, and the status that each gives its reply.
//!
//! A wrapper such as anyhow's hides the type of the error that it holds, but not the type of that error's source. So
//! each error that means something to zklb is known by a private source.

use std::error::Error;
use std::fmt;
use std::iter::successors;

use zklb_registry::Address;
use zklb_wire::Status;

/// An error that ends one request. The client gets its message, and the session goes on.
///
/// Unless it is a [`Rejection::BadRequest`], it counts with the client's circuit breaker, and an
/// idempotent request may be sent again.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A [`Failure`] that gives the reply a status of its own. It may be wrapped in other errors, such as anyhow's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rejection {
    /// The request is at fault, and would fail on any server. It is not sent again.
    BadRequest(String),
    /// The handler has too much to do, and has done nothing of this request. Any request may be sent
    /// again after this.
    Overloaded,
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BadRequest(message) => message,
            Self::Overloaded => "overloaded",
        })
    }
}

impl Error for Rejection {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(match self {
            Self::BadRequest(_) => &StatusMarker(Status::BadRequest),
            Self::Overloaded => &StatusMarker(Status::Overloaded),
        })
    }
}

impl Rejection {
    /// A [`Self::BadRequest`] with the message of `cause`.
    pub fn bad_request(cause: impl std::fmt::Display) -> Self {
        Self::BadRequest(cause.to_string())
    }
}

/// A [`Failure`] by which [`Server::serve_with`](crate::Server::serve_with) turns a client away for good. The client
/// gets the message, and asks no other server. It may be wrapped in other errors, such as anyhow's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the client is denied")]
pub struct Denied(#[source] DenialMessage);

/// The message of a denial. It is the denial's source, so that it can be found inside a wrapper.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
struct DenialMessage(String);

impl Denied {
    /// A denial with the message of `cause`.
    pub fn because(cause: impl std::fmt::Display) -> Self {
        Self(DenialMessage(cause.to_string()))
    }

    /// The message of the denial that `failure` is or wraps, if there is one.
    pub(crate) fn find_in(failure: &Failure) -> Option<String> {
        chain(failure).find_map(|error| Some(error.downcast_ref::<DenialMessage>()?.0.clone()))
    }
}

/// The failure of a join whose key another server owns.
#[derive(Debug, thiserror::Error)]
#[error("another server owns the key")]
pub(crate) struct Redirect(#[source] OwnerAddress);

#[derive(Debug, thiserror::Error)]
#[error("it is at {0}")]
struct OwnerAddress(Address);

impl Redirect {
    pub(crate) fn to(owner: Address) -> Self {
        Self(OwnerAddress(owner))
    }

    /// The owner that `failure` names, if it is or wraps a redirect.
    pub(super) fn find_in(failure: &Failure) -> Option<Address> {
        chain(failure).find_map(|error| Some(error.downcast_ref::<OwnerAddress>()?.0.clone()))
    }
}

/// The failure of a request whose handler has let it be cancelled.
#[derive(Debug)]
pub(super) struct Cancelled;

impl fmt::Display for Cancelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the request was cancelled at the server")
    }
}

impl Error for Cancelled {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&StatusMarker(Status::Cancelled))
    }
}

/// The failure of a request that the server has dropped half done.
#[derive(Debug)]
pub(super) struct CutOff;

impl fmt::Display for CutOff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the server stopped before the request was done")
    }
}

impl Error for CutOff {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&StatusMarker(Status::CutOff))
    }
}

/// The source of an error whose reply has a status of its own.
#[derive(Debug, thiserror::Error)]
#[error("the reply's status is {0:?}")]
struct StatusMarker(Status);

/// The status and the message of the reply to a request that has ended in `failure`.
pub(crate) fn classify(failure: &Failure) -> (Status, String) {
    let marked = chain(failure).find_map(|error| {
        let StatusMarker(status) = error.source()?.downcast_ref()?;
        Some((*status, error.to_string()))
    });
    marked.unwrap_or_else(|| (Status::Failed, failure.to_string()))
}

/// `failure`, and then its sources.
fn chain(failure: &Failure) -> impl Iterator<Item = &(dyn Error + 'static)> {
    successors(Some(failure.as_ref() as &(dyn Error + 'static)), |&error| error.source())
}
