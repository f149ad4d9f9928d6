//! The znodes through which operators steer running servers and clients.

pub(crate) mod drain;
pub(crate) mod live;
pub(crate) mod pause;
pub(crate) mod store;
