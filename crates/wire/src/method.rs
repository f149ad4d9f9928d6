//! What the two sides of a typed call agree on.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A request that has a type, and names the type of its reply. Both travel as JSON.
///
/// A service with several methods gives each a [`NAME`](Self::NAME), by which its router tells them apart.
pub trait Method: Serialize + DeserializeOwned {
    /// The name under which a router finds the method. A service with only one needs none.
    const NAME: &'static str = "";

    /// What the handler answers. For a streamed reply, this is the type of each part.
    type Reply: Serialize + DeserializeOwned;

    /// Whether the request is safe to run twice, and so may be sent again after a failure. By default it is not.
    fn is_idempotent(&self) -> bool {
        false
    }
}
