//! The arguments and results of calls to ZooKeeper.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

/// A session, as one connection opened or resumed it.
#[derive(Clone, Debug)]
pub struct Session {
    /// The id, which the session's ephemeral znodes show as their owner.
    pub id: i64,
    /// The session timeout that this connection's node has granted.
    pub timeout: Duration,
    /// What the backend needs in order to resume the session.
    pub password: Arc<dyn Any + Send + Sync>,
}

/// A znode's metadata, under ZooKeeper's own names. A zxid is the number of a transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    /// The transaction that created the znode.
    pub czxid: i64,
    /// The transaction that last set its data.
    pub mzxid: i64,
    /// The transaction that last added or removed a child.
    pub pzxid: i64,
    /// When it was created, in milliseconds since 1970.
    pub ctime: i64,
    /// When its data was last set, in milliseconds since 1970.
    pub mtime: i64,
    /// How often its data has been set since its creation.
    pub version: i32,
    /// The session that owns it, or 0 if it is not ephemeral.
    pub ephemeral_owner: i64,
    /// How many children it has.
    pub num_children: i32,
}

/// A znode's data and metadata.
pub type Data = (Vec<u8>, Stat);

/// The kind of a new znode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CreateMode {
    /// The znode stays until it is deleted.
    Persistent,
    /// The znode is deleted when its session ends.
    Ephemeral,
    /// The znode is ephemeral, and ZooKeeper appends a number of ten digits to its name.
    EphemeralSequential,
    /// ZooKeeper deletes the znode some time after its last child has gone.
    Container,
}

/// One step of a [transaction](crate::Connection::multi). The first field is always a path.
#[derive(Clone, Copy, Debug)]
pub enum Operation<'a> {
    /// Creates a znode with this data.
    Create(&'a str, &'a [u8], CreateMode),
    /// Replaces a znode's data.
    SetData(&'a str, &'a [u8]),
    /// Deletes a znode.
    Delete(&'a str),
    /// Fails unless the znode exists.
    Check(&'a str),
}

/// The change that fired a [`Watch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The znode was created.
    Created,
    /// The znode was deleted.
    Deleted,
    /// The znode's data was set.
    DataChanged,
    /// A child was added or removed.
    ChildrenChanged,
}

/// A watch, which fires once. Its event arrives before the reply to any request that shows the change.
pub struct Watch(BoxFuture<'static, Option<Event>>);

impl Watch {
    /// Wraps the arrival of an event. `None` means that the connection ended first.
    pub fn new(event: impl Future<Output = Option<Event>> + Send + 'static) -> Self {
        Self(Box::pin(event))
    }

    /// Waits for the change. If the connection is lost first, it waits for ever.
    pub async fn changed(self) -> Event {
        match self.0.await {
            Some(event) => event,
            None => std::future::pending().await,
        }
    }
}

impl fmt::Debug for Watch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watch")
    }
}
