//! What every lock of one [`Locks`](crate::Locks) works with.

pub(crate) mod orphans;

use std::sync::Arc;

use zklb_zk::ZooKeeper;

use self::orphans::Sweeper;
use crate::layout::name::Naming;

#[derive(Clone, Debug)]
pub(crate) struct Context {
    pub(crate) zk: ZooKeeper,
    pub(crate) sweeper: Arc<Sweeper>,
    pub(crate) naming: Naming,
    /// The data of our nodes, which tells an operator who we are.
    pub(crate) id: Arc<str>,
}
