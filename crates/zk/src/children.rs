//! Reading the children of a folder. A folder that does not exist is treated as empty.

use crate::client::Client;
use crate::client::error::Error;
use crate::client::types::{Data, Watch};
use crate::config::path::NodePath;

/// The most reads in one request. ZooKeeper drops the connection on a request of more than about 1 MB.
const READS_PER_REQUEST: usize = 500;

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
) -> Result<(Vec<String>, Watch), Error> {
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

/// Reads the children of `folder` that are called `names`, many in a request. Each has a result of its own.
pub async fn read_children<'a>(
    client: &Client,
    folder: &NodePath,
    names: &'a [String],
) -> Result<Vec<(&'a str, Result<Data, Error>)>, Error> {
    let mut results = Vec::with_capacity(names.len());
    for batch in names.chunks(READS_PER_REQUEST) {
        let paths = Vec::from_iter(batch.iter().map(|name| format!("{folder}/{name}")));
        results.extend(batch.iter().map(String::as_str).zip(client.get_many(&paths).await?));
    }
    Ok(results)
}
