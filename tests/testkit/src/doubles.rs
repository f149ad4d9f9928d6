//! Clients and servers in the test's own process.

pub(crate) mod greeter;
pub(crate) mod hoarder;
pub(crate) mod moody;
pub(crate) mod peer;
pub(crate) mod serving;
pub(crate) mod traffic;
