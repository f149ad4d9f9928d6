//! Ways to break a network, a hand-over or an ensemble.

#[cfg(target_os = "linux")]
pub(crate) mod control_relay;
pub(crate) mod maintenance;
pub(crate) mod proxy;
