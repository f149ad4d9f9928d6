//! How many processes pick among a service's plain servers. Each allows for the others acting on the same counts, so
//! one that knows that it is alone can place its connections exactly.

use std::convert::Infallible;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use zklb_net::sys;
use zklb_zk::{Client, CreateMode, Error, NodePath, watch_children};

use crate::logged_backoff::LoggedBackoff;
use crate::records::listener::{LISTENERS, ListenerPorts, ListenerRecord};
use crate::registry::Registry;

/// Up to this many listeners watch their number. Past that it matters little, and each change would wake them all.
const FEW: usize = 16;
/// How often listeners count themselves while they are too many to watch.
const RECOUNT_AFTER: Duration = Duration::from_secs(60);

/// This process's membership among the service's listeners and connectors, which lasts until its [`Registry`] is
/// closed.
#[derive(Debug)]
pub struct ListenerMembership {
    size: Arc<AtomicU32>,
    _member: AbortOnDropHandle<()>,
}

impl ListenerMembership {
    /// Joins in the background, and tells operators of its `ports`, until it is told to `leave`. Needs a tokio runtime.
    pub fn join(registry: &Registry, ports: ListenerPorts, leave: CancellationToken) -> Self {
        let folder = registry.control_node(LISTENERS);
        let registry = registry.clone();
        let size = Arc::default();
        let id = sys::unique_id().to_string();
        let found = Arc::clone(&size);
        let zk = registry.zookeeper().clone();
        let node = zk.ephemeral(folder.child(&id).unwrap_or_default());
        let keep_joined = async move {
            node.creating();
            let mut backoff = LoggedBackoff::new(&registry, format!("register under {folder}"));
            loop {
                let error = registry
                    .while_connected(|client| {
                        join_and_count(&registry, client, &folder, &id, ports, &found, &mut backoff)
                    })
                    .await;
                backoff.wait_after(error).await;
            }
        };
        let member = async move {
            tokio::select! {
                () = zk.closing() => {}
                () = leave.cancelled() => {}
                () = keep_joined => {}
            }
        };
        Self { size, _member: AbortOnDropHandle::new(sys::spawn(member)) }
    }

    /// The number of listeners, this one included, if they are known to be few.
    pub fn size(&self) -> Option<NonZeroU32> {
        NonZeroU32::new(self.size.load(Ordering::Relaxed))
    }
}

async fn join_and_count(
    registry: &Registry,
    client: Client,
    folder: &NodePath,
    id: &str,
    ports: ListenerPorts,
    size: &AtomicU32,
    backoff: &mut LoggedBackoff,
) -> Result<Infallible, Error> {
    loop {
        let (members, watcher) = watch_children(&client, folder).await?;
        if !members.iter().any(|member| member == id) {
            let record = ListenerRecord::own(ports, registry.service().ensemble()).await;
            let path = folder.child(id).unwrap_or_default();
            registry.create(&client, &path, &record.encode(), CreateMode::Ephemeral).await?;
            continue;
        }
        backoff.reset();
        if members.len() <= FEW {
            size.store(members.len() as u32, Ordering::Relaxed);
            watcher.changed().await;
        } else {
            size.store(0, Ordering::Relaxed);
            sleep(RECOUNT_AFTER).await;
        }
    }
}
