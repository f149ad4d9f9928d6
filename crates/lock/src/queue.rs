//! The waiting queue under every lock: ZooKeeper's
//! [lock recipe](https://zookeeper.apache.org/doc/current/recipes.html#sc_recipes_Locks).
//!
//! Each contender creates an ephemeral sequential node in the lock's folder. It holds the lock when no node with a
//! lower number excludes it. Until then it watches only the nearest such node, so a release wakes no herd.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::Instant;
use zklb_zk::{Client, Error as ZkError, NodePath, children};

use crate::context::Context;
use crate::error::Error;
use crate::guard::Guard;
use crate::layout::name::{CURATOR_FOLDERS, Contender, Kind, is_kazoo_permit, is_zklb};
use crate::layout::path::resolve;
use crate::layout::position::{Position, position_of};
use crate::ticket::handoff;
use crate::ticket::{QueueFolder, Ticket};
use crate::wait::{change_of, timer, while_reachable};

/// The most bytes of data in a contender's node.
const MAX_DATA: usize = 64 * 1024;

/// Contenders at one path, served in order of arrival.
#[derive(Clone, Debug)]
pub(crate) struct Queue {
    pub(crate) context: Context,
    pub(crate) folder: QueueFolder,
    audited: Arc<OnceCell<()>>,
}

impl Queue {
    pub(crate) fn new(context: &Context, path: &str) -> Result<Self, Error> {
        let path = resolve(&context.zk, path)?;
        Ok(Self::in_folder(context, QueueFolder { top: path.clone(), path }))
    }

    pub(crate) fn in_folder(context: &Context, folder: QueueFolder) -> Self {
        Self { context: context.clone(), folder, audited: Arc::default() }
    }

    /// Takes the lock. It waits for other contenders for at most `max_wait`, or with `None` for as long as it takes.
    pub(crate) async fn acquire(
        &self,
        kind: Kind,
        data: &[u8],
        max_wait: Option<Duration>,
    ) -> Result<Option<Guard>, Error> {
        let zk = &self.context.zk;
        let mut give_up = pin!(timer(max_wait));
        let acquire = async {
            while let Some(ticket) = self.reach_front(kind, data, give_up.as_mut()).await? {
                if let Some(guard) = Guard::claim(zk, ticket).await {
                    return Ok(Some(guard));
                }
            }
            Ok(None)
        };
        while_reachable(zk, max_wait, acquire).await
    }

    /// Joins the queue, and waits until nobody is ahead. Returns `None` if it still has to wait when `give_up`
    /// completes.
    pub(crate) async fn reach_front(
        &self,
        kind: Kind,
        data: &[u8],
        mut give_up: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<Option<Ticket>, Error> {
        let path = &self.folder.path;
        let (mut ticket, mut children) = self.take_ticket(kind, data).await?;
        self.check_for_semaphore(&children).await?;
        let contended = children.len() > 1;
        loop {
            let ahead = match position_of(path.as_str(), &children, &ticket.node.name)? {
                Position::Front => break,
                Position::Behind(ahead) => ahead,
                Position::Missing => {
                    (ticket, children) = self.take_ticket(kind, data).await?;
                    continue;
                }
            };
            tokio::select! {
                biased;
                () = &mut give_up => return Ok(None),
                handed_over = self.wait_for(ahead) => if handed_over? { break },
            }
            children = self.children(path).await?;
        }
        if contended && kind != Kind::Read {
            ticket.hand_off_on_removal();
        }
        Ok(Some(ticket))
    }

    /// Fails if Curator or kazoo holds a semaphore at this path, whose children are `names`. Its permits are in no
    /// queue, so it would not exclude us.
    async fn check_for_semaphore(&self, names: &[String]) -> Result<(), Error> {
        let zk = &self.context.zk;
        let path = &self.folder.path;
        let conflict = |node: &str, theirs| Error::OtherNaming {
            path: path.to_string(),
            node: node.into(),
            theirs,
            advice: "use a semaphore, or another path",
        };
        for name in names.iter().filter(|name| !is_zklb(name) && Contender::parse(name).is_none()) {
            let Ok(child) = &path.child(name) else { continue };
            if name == CURATOR_FOLDERS[1] {
                let is_permit = |name: &&String| name.contains("-lease-") && !is_zklb(name);
                if let Some(permit) = self.children(child).await?.iter().find(is_permit) {
                    return Err(conflict(permit, "Curator's semaphore"));
                }
            } else if is_kazoo_permit(name) {
                // The folder of another lock can have such a name too, but is not ephemeral.
                let stat =
                    zk.retry(|client| async move { client.check_stat(child.as_str()).await });
                if stat.await.ok().flatten().is_some_and(|stat| stat.ephemeral_owner != 0) {
                    return Err(conflict(name, "kazoo's semaphore"));
                }
            }
        }
        Ok(())
    }

    /// Waits until `ahead` changes or is gone, or until a reconnect, after which our own node may be gone.
    /// Returns true if it has handed over to us.
    async fn wait_for(&self, ahead: Contender<'_>) -> Result<bool, Error> {
        let zk = &self.context.zk;
        let node = &format!("{}/{}", self.folder.path, ahead.name);
        let mut listed_at = Some(Instant::now());
        let wait = |client: Client| {
            let listed_at = listed_at.take();
            async move {
                match listed_at {
                    None => Ok(false),
                    Some(at) if ahead.is_zklb() && !ahead.shares => {
                        handoff::wait(&client, node, at).await
                    }
                    Some(_) => change_of(&client, node).await.map(|()| false),
                }
            }
        };
        match zk.retry(wait).await {
            Err(ZkError::NoNode) => Ok(false),
            outcome => outcome.map_err(|error| Error::from_zookeeper(zk, error, node)),
        }
    }

    pub(crate) async fn children(&self, path: &NodePath) -> Result<Vec<String>, Error> {
        let list = |client| async move { children(&client, path).await };
        self.context
            .zk
            .retry(list)
            .await
            .map_err(|error| Error::from_zookeeper(&self.context.zk, error, path))
    }

    pub(crate) async fn take_ticket(
        &self,
        kind: Kind,
        data: &[u8],
    ) -> Result<(Ticket, Vec<String>), Error> {
        if data.len() > MAX_DATA {
            return Err(Error::Invalid("a contender's id or value may be at most 64 KiB"));
        }
        self.audited.get_or_init(|| self.context.zk.audit(&self.folder.top)).await;
        Ticket::take(&self.context, &self.folder, kind, data).await
    }
}
