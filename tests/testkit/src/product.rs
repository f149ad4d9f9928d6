//! zklb's own commands and a real ensemble, as a test drives them.

mod class_archive;
pub(crate) mod cluster;
pub(crate) mod listener_process;
pub(crate) mod runner;
pub(crate) mod upgradable;
pub(crate) mod work_server;
