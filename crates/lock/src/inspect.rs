//! Reading who holds a path and who waits for it, whatever the recipe.

use zklb_net::sys;
use zklb_zk::zookeeper_client::{Client, Error as ZkError, MultiReadResult};
use zklb_zk::{NodePath, ZooKeeper, children, read_children};

use crate::error::Error;
use crate::name::{CURATOR_FOLDERS, Contender, Recipe, is_kazoo_permit, kazoo_gate, line};
use crate::participant::{LEADER, Participant};
use crate::position::is_at_front;
use crate::queue::{resolve, while_reachable};

const PERMIT: &str = "permit";

/// Those at one path, each list in order of arrival.
#[derive(Debug, Default)]
pub struct Participants {
    pub holders: Vec<Participant>,
    pub waiters: Vec<Participant>,
    /// The names of the children that are not in its queue, such as the folders of other locks.
    pub others: Vec<String>,
}

/// Those at `path`, with at most `max_waiters` of each queue's waiters.
pub async fn participants(
    zk: &ZooKeeper,
    path: &str,
    max_waiters: usize,
) -> Result<Participants, Error> {
    let path = &resolve(zk, path)?;
    let read = |client| async move { read(&client, path, max_waiters).await };
    let found =
        async { zk.retry(read).await.map_err(|error| Error::from_zookeeper(zk, error, path)) };
    while_reachable(zk, Some(zk.session_timeout()), found).await
}

async fn read(
    client: &Client,
    path: &NodePath,
    max_waiters: usize,
) -> Result<Participants, ZkError> {
    let names = children(client, path).await?;
    let queue = line(&names);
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

    // A semaphore has a gate and a folder of permits, in one of two layouts.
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
    let permits = permits.into_iter().map(|name| (name, PERMIT)).collect();
    let mut permits = describe(client, &folder, permits).await?;
    // The folder of another lock can have a name like a permit's, but is not ephemeral.
    permits.retain(|it| it.session != 0);
    permits.sort_by_key(|permit| permit.token);
    let at_the_gate = children(client, &gate).await?;
    let at_the_gate = line(&at_the_gate).into_iter().take(max_waiters.max(1));
    let at_the_gate = at_the_gate.map(|it| (it.name.into(), PERMIT)).collect();
    let waiters = describe(client, &gate, at_the_gate).await?;
    permits.pop_if(|last| waiters.first().is_some_and(|first| is_still_awaited(last, first)));
    found.holders.extend(permits);
    found.waiters.extend(waiters.into_iter().take(max_waiters));
    Ok(found)
}

/// Whether the newest `permit` is only asked for. The `first` at the gate makes its permit's node and then waits,
/// unless it is kazoo itself, which waits first.
fn is_still_awaited(permit: &Participant, first: &Participant) -> bool {
    let is_kazoo = |it: Contender<'_>| it.recipe == Recipe::Kazoo && !it.is_zklb();
    permit.session == first.session
        && permit.token > first.token
        && !Contender::parse(&first.node).is_some_and(is_kazoo)
}

fn claim(contender: &Contender<'_>) -> &'static str {
    match contender.recipe {
        _ if contender.shares => "shared",
        Recipe::CuratorLatch => LEADER,
        _ => "exclusive",
    }
}

/// Those of `nodes` that still exist. Each comes with its claim.
async fn describe(
    client: &Client,
    folder: &NodePath,
    nodes: Vec<(String, &'static str)>,
) -> Result<Vec<Participant>, ZkError> {
    let (names, claims): (Vec<_>, Vec<_>) = nodes.into_iter().unzip();
    let results = read_children(client, folder, &names).await?;
    let mut found = Vec::new();
    let now = sys::unix_time();
    for ((name, result), claim) in results.into_iter().zip(claims) {
        match result {
            MultiReadResult::Data { data, stat } => {
                found.push(Participant::new(name, claim, (&data, &stat), now));
            }
            MultiReadResult::Error { err } if err != ZkError::NoNode => return Err(err),
            _ => {}
        }
    }
    Ok(found)
}
