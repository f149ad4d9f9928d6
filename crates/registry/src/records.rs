//! What each server publishes of itself, and how it is written and read.

pub(crate) mod folder;
mod foreign;
pub(crate) mod listener;
pub(crate) mod loopback;
pub(crate) mod members;
pub(crate) mod movers;
mod node;
pub(crate) mod outage;
pub(crate) mod record;
pub(crate) mod registration;
pub(crate) mod replication;
pub(crate) mod sample;
pub(crate) mod shed;
pub(crate) mod snapshot;
pub(crate) mod work;
