//! The calls that zklb makes to ZooKeeper, as one interface: [`Connection`].
//!
//! It has two implementations. The module `library` adapts the crate `zookeeper-client`, and is the only code that
//! names it. The simulation in `tests/sim` builds with `--cfg zklb_sim`, and supplies a model in its place.
//! `tests/suite/contract/rules.rs` holds both to the same rules.

pub(crate) mod acl;
#[cfg_attr(not(zklb_sim), path = "client/library.rs")]
#[cfg_attr(zklb_sim, path = "client/simulated.rs")]
pub(crate) mod backend;
pub(crate) mod credentials;
pub(crate) mod error;
pub(crate) mod types;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use zklb_net::Address;
use zklb_net::tls::ClientTls;

use self::acl::{Acl, Permission};
use self::credentials::Credentials;
use self::error::{Error, MultiError};
use self::types::{CreateMode, Data, Operation, Session, Stat, Watch};

/// How long a close waits for ZooKeeper to confirm it.
pub(crate) const CLOSE_WAIT: Duration = Duration::from_secs(1);

/// The answer to a request that has been sent.
pub type Reply<'a, T, E = Error> = BoxFuture<'a, Result<T, E>>;

/// One connection to one node of an ensemble. It never reconnects, and dropping it closes its session.
///
/// A request is sent when its method is called, not when the reply is awaited, and requests are answered in order.
/// Once the connection is [lost](Self::lost), unanswered and later requests fail with a
/// [transient](Error::is_transient) error, and watches no longer fire.
pub trait Connection: Send + Sync {
    /// The session that this connection serves.
    fn session(&self) -> &Session;

    /// A token that is cancelled when the connection breaks or the session ends.
    fn lost(&self) -> &CancellationToken;

    /// Creates a znode with the ACL of the [`ConnectOptions`]. Returns its stat and, if it is sequential, its number.
    fn create<'a>(&'a self, path: &'a str, data: &[u8], mode: CreateMode)
    -> Reply<'a, (Stat, i64)>;

    /// Replaces a znode's data, if the znode has `version` or none is given.
    fn set_data(&self, path: &str, data: &[u8], version: Option<i32>) -> Reply<'_, Stat>;

    /// Deletes a znode, if it has `version` or none is given.
    fn delete(&self, path: &str, version: Option<i32>) -> Reply<'_, ()>;

    /// Applies all of `operations` in one transaction, or none of them.
    fn multi(&self, operations: &[Operation<'_>]) -> Reply<'_, (), MultiError>;

    /// Reads a znode's stat, which is `None` if the znode does not exist.
    fn check_stat(&self, path: &str) -> Reply<'_, Option<Stat>>;

    /// Reads a znode's stat, and watches for its creation, deletion or change of data.
    fn check_and_watch_stat(&self, path: &str) -> Reply<'_, (Option<Stat>, Watch)>;

    /// Reads a znode's data.
    fn get_data(&self, path: &str) -> Reply<'_, Data>;

    /// Reads a znode's data, and watches for its deletion or change of data.
    fn get_and_watch_data(&self, path: &str) -> Reply<'_, (Vec<u8>, Stat, Watch)>;

    /// Reads many znodes in one request. There is one result for each path, in the same order.
    fn get_many(&self, paths: &[String]) -> Reply<'_, Vec<Result<Data, Error>>>;

    /// Lists the names of a znode's children.
    fn list_children(&self, path: &str) -> Reply<'_, Vec<String>>;

    /// Lists the names of a znode's children, and watches for a change to the list or the znode's deletion.
    fn list_and_watch_children(&self, path: &str) -> Reply<'_, (Vec<String>, Watch)>;

    /// Lists the paths of all the session's ephemeral znodes.
    fn list_ephemerals(&self) -> Reply<'_, Vec<String>>;

    /// Reads a znode's ACL.
    fn get_acl(&self, path: &str) -> Reply<'_, Vec<Acl>>;

    /// Replaces a znode's ACL.
    fn set_acl(&self, path: &str, acl: &[Acl]) -> Reply<'_, ()>;

    /// Waits until this node has caught up with the ensemble's leader.
    fn sync(&self) -> Reply<'_, ()>;
}

/// The settings of one attempt to connect.
#[derive(Clone, Debug)]
pub struct ConnectOptions {
    /// The node to dial.
    pub node: Address,
    /// The session timeout to ask for.
    pub session_timeout: Duration,
    /// How long the node may be silent before the connection counts as lost. The default is 0.4 session timeouts.
    pub silence_limit: Option<Duration>,
    /// The session to resume, in place of opening a new one.
    pub resume: Option<Session>,
    /// The user to sign in as.
    pub credentials: Option<Credentials>,
    /// The TLS settings, unless the connection is plain.
    pub tls: Option<ClientTls>,
    /// The ACL of the znodes that the connection creates.
    pub acl: Vec<Acl>,
}

impl ConnectOptions {
    /// Options for a new, anonymous session without TLS, whose znodes are open to anyone.
    pub fn new(node: Address, session_timeout: Duration) -> Self {
        Self {
            node,
            session_timeout,
            silence_limit: None,
            resume: None,
            credentials: None,
            tls: None,
            acl: vec![Acl::anyone(Permission::ALL)],
        }
    }
}

/// A shared handle on a [`Connection`]. The session is closed when the last clone is dropped.
#[derive(Clone)]
pub struct Client(Arc<dyn Connection>);

impl Client {
    /// Wraps an open connection.
    pub fn new(connection: impl Connection + 'static) -> Self {
        Self(Arc::new(connection))
    }

    /// Makes one attempt to connect. [`ZooKeeper`](crate::ZooKeeper) retries, and replaces lost connections.
    pub async fn connect(options: ConnectOptions) -> Result<Self, Error> {
        backend::connect(options).await
    }

    /// Drops this clone, and waits up to a second for the other clones to go and for the session to end. A process that
    /// exits sooner leaves its ephemeral znodes behind for a session timeout.
    pub async fn close(self) {
        let lost = self.lost().clone();
        drop(self);
        let _ = timeout(CLOSE_WAIT, lost.cancelled()).await;
    }

    /// Creates the persistent znode `path` and its missing parents. It is no error if they exist.
    pub async fn mkdir(&self, path: &str) -> Result<(), Error> {
        // The deepest znode is tried first, because creating a parent that exists may be forbidden.
        let mut missing = vec![path];
        while let Some(&path) = missing.last() {
            match self.create(path, &[], CreateMode::Persistent).await {
                Ok(_) | Err(Error::NodeExists) => _ = missing.pop(),
                Err(Error::NoNode) => match path.rsplit_once('/') {
                    None | Some(("", _)) => return Err(Error::NoNode),
                    Some((parent, _)) => missing.push(parent),
                },
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Deref for Client {
    type Target = dyn Connection;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(self.session()).finish()
    }
}
