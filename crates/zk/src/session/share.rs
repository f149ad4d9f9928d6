//! Sharing one session among several users, each of which can close its handle alone.
//!
//! The roles of an agent, and the users of a shared `Config`, each have such a handle, called a *share*. ZooKeeper
//! removes ephemeral znodes only when their session ends, so a share that is closed deletes its own.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, Weak};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use zklb_net::sys;

use super::ZooKeeper;
use crate::client::error::Error;
use crate::client::types::Stat;
use crate::client::{CLOSE_WAIT, Client};
use crate::config::Config;
use crate::config::path::NodePath;

#[derive(Debug)]
pub(super) struct Share {
    session: Arc<ZooKeeper>,
    removals: TaskTracker,
}

impl Share {
    /// Waits briefly for this share's znodes to be deleted. If ZooKeeper is away, the deletions go on in the
    /// background.
    pub(super) async fn close(&self) {
        self.removals.close();
        tokio::select! {
            _ = timeout(CLOSE_WAIT, self.removals.wait()) => {}
            () = self.session.disconnected() => {}
        }
    }
}

/// Tracks our ephemeral znode at one path. Users of one session that track the same path share the znode, so one can
/// take it over from another. On a [shared](ZooKeeper::share) session the znode is deleted when the last of them is
/// dropped, unless somebody else has created it anew.
#[derive(Debug)]
pub struct Ephemeral {
    creation: Arc<Mutex<Creation>>,
    /// Starts the removal when it is dropped, which is after the field above.
    _in_use: oneshot::Sender<()>,
}

/// The znodes that the users of one session track, by path.
pub(super) type Ephemerals = Arc<Mutex<BTreeMap<String, Weak<Mutex<Creation>>>>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Creation {
    NotBegun,
    Unanswered,
    /// The znode was created by this transaction.
    Done(i64),
}

impl Ephemeral {
    /// Records that a request to create the znode is about to be sent.
    pub fn creating(&self) {
        *self.creation.lock() = Creation::Unanswered;
    }

    /// Records that the request has created the znode with this `stat`.
    pub fn created(&self, stat: &Stat) {
        *self.creation.lock() = Creation::Done(stat.czxid);
    }

    /// Whether `stat` is that of the node which was last [created](Self::created), and `client`'s session owns it.
    pub fn is_ours(&self, stat: &Stat, client: &Client) -> bool {
        *self.creation.lock() == Creation::Done(stat.czxid) && is_owned(stat, client)
    }
}

impl ZooKeeper {
    /// Another handle on this session. Closing it leaves the session open, and waits only until its
    /// [ephemeral nodes](Self::ephemeral) are gone.
    pub fn share(&self) -> Self {
        Self::share_of(self.clone().into())
    }

    /// Takes a share of the session of a shared `config`, and opens that session if nobody has yet.
    pub(super) fn join_shared(config: &Config) -> Option<Self> {
        let mut slot = config.shared.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner);
        let open = slot.as_ref().and_then(|session| session.upgrade()?.downcast::<Self>().ok());
        // A session that was opened on another runtime may have lost its task when that runtime ended.
        let open = open.filter(|session| session.client.has_changed().is_ok());
        let session = open.unwrap_or_else(|| Self::start(config.clone(), true).into());
        *slot = Some(Arc::downgrade(&session) as _);
        Some(Self::share_of(session))
    }

    fn share_of(session: Arc<Self>) -> Self {
        let stop = Arc::new(session.stop.token().child_token().drop_guard());
        let share = Share { session: session.clone(), removals: TaskTracker::new() };
        Self { stop, share: Some(share.into()), ..Arc::unwrap_or_clone(session) }
    }

    /// The handle on the session that this is a share of, which stays usable after this is closed. If this is no share,
    /// it is this handle itself.
    pub fn underlying(&self) -> &Self {
        self.share.as_ref().map_or(self, |share| &share.session)
    }

    /// If this is a share, starts `removal`, which deletes its znodes through the underlying session. [`Self::close`]
    /// waits for it.
    pub fn clean_up<Removal>(&self, removal: impl FnOnce(Self) -> Removal)
    where
        Removal: Future<Output = ()> + Send + 'static,
    {
        if let Some(share) = &self.share {
            let session = share.session.clone();
            let removal = removal(self.underlying().clone());
            sys::spawn(share.removals.track_future(async move {
                removal.await;
                drop(session);
            }));
        }
    }

    /// Keeps track of the ephemeral node that the caller is going to create at `path`. Needs a tokio runtime.
    pub fn ephemeral(&self, path: NodePath) -> Ephemeral {
        let creation = self.creation_at(&path);
        let (in_use, dropped) = oneshot::channel();
        let own = creation.clone();
        self.clean_up(async move |session| {
            let _ = dropped.await;
            if let Some(creation) = Arc::into_inner(own).map(Mutex::into_inner)
                && creation != Creation::NotBegun
            {
                let _ = session.retry(|client| remove(client, &path, creation)).await;
            }
        });
        Ephemeral { creation, _in_use: in_use }
    }

    fn creation_at(&self, path: &NodePath) -> Arc<Mutex<Creation>> {
        let mut tracked = self.ephemerals.lock();
        tracked.retain(|_, creation| creation.strong_count() > 0);
        let entry = tracked.entry(path.to_string()).or_default();
        let creation = entry.upgrade().unwrap_or_else(|| Mutex::new(Creation::NotBegun).into());
        *entry = Arc::downgrade(&creation);
        creation
    }

    pub(super) fn is_closed_share(&self) -> bool {
        self.share.is_some() && self.stop.token().is_cancelled()
    }
}

async fn remove(client: Client, path: &NodePath, creation: Creation) -> Result<(), Error> {
    let is_ours = |stat: &Stat| {
        is_owned(stat, &client)
            && [Creation::Unanswered, Creation::Done(stat.czxid)].contains(&creation)
    };
    match client.check_stat(path.as_str()).await?.filter(is_ours) {
        Some(_) => client.delete(path.as_str(), None).await,
        None => Ok(()),
    }
}

fn is_owned(stat: &Stat, client: &Client) -> bool {
    stat.ephemeral_owner == client.session().id
}
