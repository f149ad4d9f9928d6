//! Sharing one session among several users, each of which can close its handle alone.
//!
//! The roles of an agent, and the users of a shared `Config`, each have such a handle, called a *share*. ZooKeeper
//! removes ephemeral znodes only when their session ends, so a share that is closed deletes its own.

use std::sync::{Arc, PoisonError};

use tokio::sync::watch;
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

/// Tracks our ephemeral znode at one path. On a [shared](ZooKeeper::share) session the znode is deleted when this is
/// dropped, unless somebody else has created it anew.
#[derive(Debug)]
pub struct Ephemeral(watch::Sender<Creation>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Creation {
    NotBegun,
    Unanswered,
    /// The znode was created by this transaction.
    Done(i64),
}

impl Ephemeral {
    /// Records that a request to create the znode is about to be sent.
    pub fn creating(&self) {
        self.0.send_replace(Creation::Unanswered);
    }

    /// Records that the request has created the znode with this `stat`.
    pub fn created(&self, stat: &Stat) {
        self.0.send_replace(Creation::Done(stat.czxid));
    }

    /// Whether `stat` is that of the node which was last [created](Self::created), and `client`'s session owns it.
    pub fn is_ours(&self, stat: &Stat, client: &Client) -> bool {
        *self.0.borrow() == Creation::Done(stat.czxid) && is_owned(stat, client)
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
        let (sender, mut creation) = watch::channel(Creation::NotBegun);
        self.clean_up(async move |session| {
            while creation.changed().await.is_ok() {}
            let creation = *creation.borrow();
            if creation != Creation::NotBegun {
                let _ = session.retry(|client| remove(client, &path, creation)).await;
            }
        });
        Ephemeral(sender)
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
