//! Listing a folder that may not exist yet, or any more. It then has no children.

use zookeeper_client::{Client, Error, OneshotWatcher};

use crate::config::path::NodePath;

/// The names of the children of `folder`.
pub async fn children(client: &Client, folder: &NodePath) -> Result<Vec<String>, Error> {
    match client.list_children(folder.as_str()).await {
        Err(Error::NoNode) => Ok(Vec::new()),
        children => children,
    }
}

/// The names of the children of `folder`, and a watcher that fires when they may have changed.
pub async fn watch_children(
    client: &Client,
    folder: &NodePath,
) -> Result<(Vec<String>, OneshotWatcher), Error> {
    loop {
        match client.list_and_watch_children(folder.as_str()).await {
            Err(Error::NoNode) => {}
            listed => return listed,
        }
        if let (None, watcher) = client.check_and_watch_stat(folder.as_str()).await? {
            return Ok((Vec::new(), watcher));
        }
    }
}
