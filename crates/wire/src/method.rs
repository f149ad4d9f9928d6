//! What the two sides of a typed call agree on.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A request that has a type, and names the type of its reply. Both travel as JSON.
///
/// For a service with several kinds of request, implement it on an enum.
pub trait Method: Serialize + DeserializeOwned {
    /// What the handler answers.
    type Reply: Serialize + DeserializeOwned;

    /// Whether the request is safe to run twice, and so may be sent again after a failure. By default it is not.
    fn is_idempotent(&self) -> bool {
        false
    }
}
