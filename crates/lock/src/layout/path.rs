//! Checking the paths that users name.

use zklb_zk::{NodePath, ZooKeeper};

use crate::error::Error;

/// The longest path in bytes. An oversized request would drop the connection on every retry.
const MAX_PATH: usize = 4096;

/// Parses `path` as the user wrote it, and puts it below the session's chroot.
pub(crate) fn resolve(zk: &ZooKeeper, path: &str) -> Result<NodePath, Error> {
    if path.len() > MAX_PATH {
        return Err(Error::Invalid("a path may be at most 4 KiB"));
    }
    let path: NodePath = path.parse()?;
    path.parent().ok_or(Error::Invalid("the path must be below the root, such as /locks/job"))?;
    Ok(zk.resolve(&path))
}
