//! Several users of one session, each of which can close its handle alone.
//!
//! The end of a session is what removes ephemeral nodes. One who leaves a session that goes on must delete them.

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
    /// While ZooKeeper is away, the removals go on in the background.
    pub(super) async fn close(&self) {
        self.removals.close();
        tokio::select! {
            _ = timeout(CLOSE_WAIT, self.removals.wait()) => {}
            () = self.session.disconnected() => {}
        }
    }
}

/// The ephemeral node at one path. On a [shared](ZooKeeper::share) session it is deleted when this is dropped, unless
/// someone else has made it anew.
#[derive(Debug)]
pub struct Ephemeral(watch::Sender<Creation>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Creation {
    NotBegun,
    Unanswered,
    /// By this transaction.
    Done(i64),
}

impl Ephemeral {
    /// A request to create the node is about to be sent.
    pub fn creating(&self) {
        self.0.send_replace(Creation::Unanswered);
    }

    /// That request has made this node.
    pub fn created(&self, stat: &Stat) {
        self.0.send_replace(Creation::Done(stat.czxid));
    }

    /// Whether `stat` is that of the node which was last [created](Self::created), and `client`'s session owns it.
    pub fn is(&self, stat: &Stat, client: &Client) -> bool {
        *self.0.borrow() == Creation::Done(stat.czxid) && is_owned(stat, client)
    }
}

impl ZooKeeper {
    /// Another handle on this session. Closing it leaves the session open, and waits only until its
    /// [ephemeral nodes](Self::ephemeral) are gone.
    pub fn share(&self) -> Self {
        Self::share_of(self.clone().into())
    }

    /// A share of the session of a shared `config`, which is opened if nobody has it.
    pub(super) fn join(config: &Config) -> Option<Self> {
        let mut slot = config.shared.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner);
        let open = slot.as_ref().and_then(|session| session.upgrade()?.downcast::<Self>().ok());
        // The task of a session that another runtime has opened may have gone with that runtime.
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

    /// The handle that outlasts the closing of this one if it is a share, and otherwise this one.
    pub fn whole(&self) -> &Self {
        self.share.as_ref().map_or(self, |share| &share.session)
    }

    /// If this is a share, starts the `removal` of nodes on the session that goes on. [`Self::close`] waits for it.
    pub fn clean_up<Removal>(&self, removal: impl FnOnce(Self) -> Removal)
    where
        Removal: Future<Output = ()> + Send + 'static,
    {
        if let Some(share) = &self.share {
            let session = share.session.clone();
            let removal = removal(self.whole().clone());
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
