//! Reading who holds a path and who waits for it, whatever the recipe.

use zklb_net::sys;
use zklb_zk::{
    Client, Data, Error as ZkError, NodePath, Watch, ZooKeeper, children, read_children,
    watch_children,
};

use crate::error::Error;
use crate::layout::name::{
    CURATOR_FOLDERS, Contender, Recipe, contenders_in_order, is_kazoo_permit, kazoo_gate,
};
use crate::layout::participant::{Claim, Participant};
use crate::layout::path::resolve;
use crate::layout::position::is_at_front;
use crate::wait::while_reachable;

/// The holders and the waiters at one path, each in order of arrival.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Participants {
    /// Those who hold the lock or a permit.
    pub holders: Vec<Participant>,
    /// Those who wait.
    pub waiters: Vec<Participant>,
    /// The names of the children that are not in the queue, such as the folders of other locks.
    pub others: Vec<String>,
}

/// One node in a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The node's data, byte for byte.
    pub data: Vec<u8>,
    /// The fencing token that its owner has, or will have, as holder.
    pub token: u64,
}

impl Entry {
    fn new((data, stat): Data) -> Self {
        Self { data, token: stat.czxid as u64 }
    }
}

/// Reads the queue at one path without joining it. It writes nothing, and what it reports may be slightly out of date.
#[derive(Clone, Debug)]
pub struct Inspector {
    zk: ZooKeeper,
    path: NodePath,
}

impl Inspector {
    /// An inspector of `path`, on the session `zk`.
    pub fn new(zk: ZooKeeper, path: &str) -> Result<Self, Error> {
        Ok(Self { path: resolve(&zk, path)?, zk })
    }

    /// Reads the holders of any recipe, and at most `max_waiters` of each queue's waiters.
    pub async fn participants(&self, max_waiters: usize) -> Result<Participants, Error> {
        let found =
            self.retry(|client| async move { read(&client, &self.path, max_waiters).await });
        while_reachable(&self.zk, Some(self.zk.session_timeout()), found).await
    }

    /// Reads the queue's nodes in order of arrival.
    pub async fn entries(&self) -> Result<Vec<Entry>, Error> {
        let found = self.retry(|client| async move {
            let mut entries = Vec::new();
            for name in queue_order(&children(&client, &self.path).await?) {
                match client.get_data(&format!("{}/{name}", self.path)).await {
                    Err(ZkError::NoNode) => {}
                    data => entries.push(Entry::new(data?)),
                }
            }
            Ok(entries)
        });
        while_reachable(&self.zk, Some(self.zk.session_timeout()), found).await
    }

    /// Reads the first node of the queue, or `None` if the queue is empty. It fails if ZooKeeper is not there within a
    /// session timeout.
    pub async fn first(&self) -> Result<Option<Entry>, Error> {
        let found = self.retry(|client| async move { Ok(self.watch_first(&client).await?.0) });
        while_reachable(&self.zk, None, found).await
    }

    /// Waits, through any outage, until [`Self::first`] would give something other than `last`, and returns that.
    pub async fn first_after(&self, last: &Option<Entry>) -> Result<Option<Entry>, Error> {
        let change = |client| async move {
            loop {
                match self.watch_first(&client).await? {
                    (first, _) if first != *last => return Ok(first),
                    (_, watch) => watch.changed().await,
                };
            }
        };
        self.retry(change).await
    }

    /// While there is a first node only that is watched, so that other contenders wake no inspector.
    async fn watch_first(&self, client: &Client) -> Result<(Option<Entry>, Watch), ZkError> {
        loop {
            let (names, children_watch) = watch_children(client, &self.path).await?;
            let Some(first) = queue_order(&names).first().copied() else {
                return Ok((None, children_watch));
            };
            match client.get_and_watch_data(&format!("{}/{first}", self.path)).await {
                Ok((data, stat, watch)) => return Ok((Some(Entry::new((data, stat))), watch)),
                Err(ZkError::NoNode) => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn retry<T, Attempt: Future<Output = Result<T, ZkError>>>(
        &self,
        operation: impl FnMut(Client) -> Attempt,
    ) -> Result<T, Error> {
        self.zk
            .retry(operation)
            .await
            .map_err(|error| Error::from_zookeeper(&self.zk, error, &self.path))
    }
}

/// Picks the contenders out of a folder's `children`, and puts them in order of arrival.
pub fn queue_order(children: &[String]) -> Vec<&str> {
    contenders_in_order(children).iter().map(|contender| contender.name).collect()
}

async fn read(
    client: &Client,
    path: &NodePath,
    max_waiters: usize,
) -> Result<Participants, ZkError> {
    let names = children(client, path).await?;
    let queue = contenders_in_order(&names);
    let (front, mut behind): (Vec<_>, Vec<_>) =
        queue.iter().partition(|it| is_at_front(it, &queue));
    behind.truncate(max_waiters);
    let claims =
        |them: Vec<&Contender<'_>>| them.iter().map(|it| (it.name.into(), claim(it))).collect();
    let mut found = Participants {
        holders: describe(client, path, claims(front)).await?,
        waiters: describe(client, path, claims(behind)).await?,
        others: Vec::from_iter(names.iter().filter(|it| Contender::parse(it).is_none()).cloned()),
    };

    // A semaphore has a queue of waiters, called its gate, and a folder of permits. Curator and kazoo lay them out
    // differently.
    let (gate, folder, permits) = match CURATOR_FOLDERS.map(|name| path.child(name)) {
        [Ok(gate), Ok(leases)] if names.iter().any(|name| name == CURATOR_FOLDERS[1]) => {
            let mut permits = children(client, &leases).await?;
            permits.retain(|name| name.contains("lease-"));
            (gate, leases, permits)
        }
        _ => {
            let permits =
                Vec::from_iter(found.others.iter().filter(|name| is_kazoo_permit(name)).cloned());
            match kazoo_gate(path) {
                Ok(gate) if !permits.is_empty() => (gate, path.clone(), permits),
                _ => return Ok(found),
            }
        }
    };
    let permits = permits.into_iter().map(|name| (name, Claim::Permit)).collect();
    let mut permits = describe(client, &folder, permits).await?;
    // The folder of another lock can have a name like a permit's, but is not ephemeral.
    permits.retain(|it| it.session != 0);
    permits.sort_by_key(|permit| permit.token);
    let at_the_gate = children(client, &gate).await?;
    let at_the_gate = contenders_in_order(&at_the_gate).into_iter().take(max_waiters.max(1));
    let at_the_gate = at_the_gate.map(|it| (it.name.into(), Claim::Permit)).collect();
    let waiters = describe(client, &gate, at_the_gate).await?;
    permits.pop_if(|last| waiters.first().is_some_and(|first| is_still_awaited(last, first)));
    found.holders.extend(permits);
    found.waiters.extend(waiters.into_iter().take(max_waiters));
    Ok(found)
}

/// Whether the newest `permit` is not yet granted. The `first` waiter at the gate creates its permit's node and then
/// waits for room, unless it is kazoo itself, which waits first.
fn is_still_awaited(permit: &Participant, first: &Participant) -> bool {
    let is_kazoo = |it: Contender<'_>| it.recipe == Recipe::Kazoo && !it.is_zklb();
    permit.session == first.session
        && permit.token > first.token
        && !Contender::parse(&first.node).is_some_and(is_kazoo)
}

fn claim(contender: &Contender<'_>) -> Claim {
    match contender.recipe {
        _ if contender.shares => Claim::Shared,
        Recipe::CuratorLatch => Claim::Leader,
        _ => Claim::Exclusive,
    }
}

/// Reads the `nodes`, each given with its claim, and skips those that no longer exist.
async fn describe(
    client: &Client,
    folder: &NodePath,
    nodes: Vec<(String, Claim)>,
) -> Result<Vec<Participant>, ZkError> {
    let (names, claims): (Vec<_>, Vec<_>) = nodes.into_iter().unzip();
    let results = read_children(client, folder, &names).await?;
    let mut found = Vec::new();
    let now = sys::unix_time();
    for ((name, result), claim) in results.into_iter().zip(claims) {
        match result {
            Ok((data, stat)) => {
                found.push(Participant::new(name, claim, (&data, &stat), now));
            }
            Err(ZkError::NoNode) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}
