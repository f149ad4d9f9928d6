//! Keys with one owner.
//!
//! | Module | Job |
//! |---|---|
//! | [`key`] | What the application sees: its value behind a lock that checks the lease |
//! | [`host`] | The server's lease, and its table of keys |
//! | [`life`] | One task for each key, from its claim to its move or release |
//! | [`tenure`] | What that task shares with the key's sessions and with the rebalancer |
//! | [`members`] | The key's sessions, both those that are here and those that are on their way |
//! | [`destinations`], [`handover`] | Choosing the next owner, and the conversation with it |
//!
//! A move goes like this:
//!
//! 1. The owner dials a peer, which checks its true load as it would for a session.
//! 2. The owner lets no more requests begin, waits for the running ones, locks the value and saves it.
//! 3. It sends the state, the list of sessions, and the secret of its claim in ZooKeeper.
//! 4. The peer replaces that claim by its own, in one transaction. So the key is never free, and whoever owns it has its
//!    state.
//! 5. The owner tells the sessions where to go. The peer keeps their pushes until they have come.
//!
//! An owner that gets no answer tries to replace the claim itself. If that succeeds it goes on as before, and otherwise
//! the peer has the key.

mod destinations;
mod handover;
mod host;
pub(crate) mod key;
mod life;
pub(crate) mod local;
mod members;
mod tenure;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use zklb_registry::KeyName;

use self::host::Host;
use self::key::{Key, Keyed};
use self::local::LocalKeys;
use self::tenure::{Tenure, Value};
use crate::error::BindError;
use crate::session::Session;
use crate::session::failure::{Denied, Failure};
use crate::session::server::Server;

/// Makes the application's value for a key, from any state that its last owner has saved.
type Open = Box<
    dyn Fn(Arc<Tenure>, Option<Bytes>) -> BoxFuture<'static, Result<Value, Failure>> + Send + Sync,
>;

/// The keys of a server, whose values have the type `T`. See [`Server::keys`].
pub struct Keys<T>(Owner, PhantomData<fn() -> T>);

#[derive(Clone)]
pub(crate) enum Owner {
    Server(Arc<Host>),
    Test(Arc<LocalKeys>),
}

impl Server {
    /// Has the server own keys, such as rooms, games or documents. A key has one owner at most among the servers of the
    /// service, and all its sessions go there. Drains and rebalancing move it whole, with its sessions and its state.
    ///
    /// `open` makes the value when a key comes to this server. It gets the state that the last owner has
    /// [saved](Keyed::save), or `None` if there is none: the key is new, was given up, or has lost its owner. It should
    /// then read the application's store, and fence that with the key's [token](Key::token). It may
    /// [deny](Denied) a key that must not exist. If it fails with a state, it is called again, and the key
    /// is then handed on to another server. Only if none takes it within 30 s is the state lost.
    ///
    /// The server must be [registered](crate::Builder::register). If ZooKeeper is away for longer than its lease, it
    /// loses all its keys.
    ///
    /// ```no_run
    /// use zklb_server::{Bytes, Failure, Key, Keyed, Request, Server, Session};
    ///
    /// struct Board(Bytes);
    ///
    /// impl Keyed for Board {
    ///     async fn save(&mut self) -> Result<Bytes, Failure> {
    ///         Ok(self.0.clone())
    ///     }
    /// }
    ///
    /// async fn write(board: Key<Board>, request: Request) -> Result<Bytes, Failure> {
    ///     let mut board = board.lock().await?;
    ///     board.broadcast(request.payload().clone())?;
    ///     Ok(std::mem::replace(&mut board.0, request.into_payload()))
    /// }
    ///
    /// # async fn example(server: Server) -> Result<(), Failure> {
    /// let boards = server.keys(async |_key, state| Ok(Board(state.unwrap_or_default())))?;
    /// let new_handler = move |session: Session| {
    ///     let joining = boards.join(&session);
    ///     async move {
    ///         let board = joining.await?;
    ///         Ok(move |request| write(board.clone(), request))
    ///     }
    /// };
    /// server.serve_with(new_handler, zklb_server::stop_signal()?).await;
    /// # Ok(()) }
    /// ```
    pub fn keys<T: Keyed, Opening>(
        &self,
        open: impl Fn(Key<T>, Option<Bytes>) -> Opening + Send + Sync + 'static,
    ) -> Result<Keys<T>, BindError>
    where
        Opening: Future<Output = Result<T, Failure>> + Send + 'static,
    {
        let host = Host::install(&self.0.state, erase(open)).map_err(BindError::Keys)?;
        Ok(Keys::new(Owner::Server(host)))
    }
}

pub(crate) fn erase<T: Keyed, Opening>(
    open: impl Fn(Key<T>, Option<Bytes>) -> Opening + Send + Sync + 'static,
) -> Open
where
    Opening: Future<Output = Result<T, Failure>> + Send + 'static,
{
    Box::new(move |tenure, state| {
        open(Key::new(tenure), state).map_ok(|value| Box::new(value) as Value).boxed()
    })
}

impl<T: Keyed> Keys<T> {
    pub(crate) fn new(owner: Owner) -> Self {
        Self(owner, PhantomData)
    }

    /// Makes `session` one of the sessions of its [key](Session::key), which this server claims if it has no owner.
    ///
    /// Await this in [`Server::serve_with`], after any login, and pass its failure on. That sends the client to the
    /// key's owner, or denies a client that has named no key.
    pub fn join(
        &self,
        session: &Session,
    ) -> impl Future<Output = Result<Key<T>, Failure>> + Send + use<T> {
        let (owner, session) = (self.0.clone(), session.clone());
        async move {
            let key = session.session_key().ok_or(Denied::because("this service needs a key"))?;
            let name = KeyName::from_bytes(&key.wanted.name).map_err(Denied::because)?;
            let tenure = match owner {
                Owner::Server(host) => host.join(&name, &session).await?,
                Owner::Test(keys) => keys.join(&name, &session).await?,
            };
            Ok(Key::new(tenure))
        }
    }
}

impl<T> Clone for Keys<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> fmt::Debug for Keys<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}
