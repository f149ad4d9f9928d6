//! Several users of one session, each of which can close its handle alone.
//!
//! The end of a session is what removes ephemeral nodes. One who leaves a session that goes on must delete them.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;
use zookeeper_client::{Client, Error, Stat};

use super::ZooKeeper;
use crate::config::path::NodePath;
use crate::sys;

const CLOSE_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Share {
    session: ZooKeeper,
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
        let stop = Arc::new(self.stop.token().child_token().drop_guard());
        let share = Share { session: self.clone(), removals: TaskTracker::new() };
        Self { stop, share: Some(share.into()), ..self.clone() }
    }

    /// Keeps track of the ephemeral node that the caller is going to create at `path`. Needs a tokio runtime.
    pub fn ephemeral(&self, path: NodePath) -> Ephemeral {
        let (sender, mut creation) = watch::channel(Creation::NotBegun);
        if let Some(share) = &self.share {
            let session = share.session.clone();
            sys::spawn(share.removals.track_future(async move {
                while creation.changed().await.is_ok() {}
                let creation = *creation.borrow();
                if creation != Creation::NotBegun {
                    let _ = session.retry(|client| remove(client, &path, creation)).await;
                }
            }));
        }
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
    stat.ephemeral_owner == client.session_id().0
}
