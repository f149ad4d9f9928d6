//! Creating a znode whose folder may be missing.

use zklb_zk::NodePath;
use zklb_zk::zookeeper_client::{Acls, Client, CreateMode, Error, Stat};

/// Creates `path`, and any of its parents.
pub(crate) async fn create(
    client: &Client,
    path: &NodePath,
    data: &[u8],
    mode: CreateMode,
) -> Result<Stat, Error> {
    let options = |mode: CreateMode| mode.with_acls(Acls::anyone_all());
    let create = || client.create(path.as_str(), data, &options(mode));
    let (stat, _) = match create().await {
        // Only now, because creating a folder that exists may well be forbidden.
        Err(Error::NoNode) => {
            let folder = path.parent().unwrap_or_default();
            client.mkdir(folder.as_str(), &options(CreateMode::Persistent)).await?;
            create().await?
        }
        created => created?,
    };
    Ok(stat)
}
