//! What the rest of a server asks of the part that owns keys.

use std::fmt::Debug;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use zklb_net::sys::Transport;
use zklb_registry::Address;
use zklb_wire::{Link, SessionId, WantedKey};

use super::counter::Counted;

pub(crate) trait KeyService: Debug + Send + Sync {
    /// Keeps the right to own keys until the server has `drained`.
    fn run<'a>(&'a self, drained: &'a CancellationToken) -> BoxFuture<'a, ()>;

    /// Finds the owner of the key that `session` has named.
    fn locate<'a>(&'a self, key: &'a WantedKey, session: SessionId) -> BoxFuture<'a, Location>;

    /// Whether the server has lately failed to open this key, and so takes no hand-over of it.
    fn refuses(&self, key: &[u8]) -> bool;

    /// Takes a key over from the peer on `link`, which has been welcomed and is `counted`.
    fn receive(
        self: Arc<Self>,
        key: Bytes,
        link: Link<Transport>,
        counted: Counted,
    ) -> BoxFuture<'static, ()>;

    /// Waits until a stopping server owns no key.
    fn all_gone(&self) -> BoxFuture<'_, ()>;

    /// Drops every key at once.
    fn abort(&self);
}

/// Where a key is.
pub(crate) enum Location {
    Here,
    /// The key has moved here, and a place has been kept for this session.
    Expected,
    Elsewhere(Address),
    /// It has no owner.
    Nowhere,
    /// ZooKeeper cannot be asked, or the key is still being claimed, moved or given up.
    Unknown,
}
