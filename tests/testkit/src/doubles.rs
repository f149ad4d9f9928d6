//! Clients and servers in the test's own process.

pub(crate) mod echo_server;
pub(crate) mod greeter;
pub(crate) mod peer;
pub(crate) mod slow_client;
pub(crate) mod test_server;
pub(crate) mod traffic;
