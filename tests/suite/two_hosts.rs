//! Servers and clients on different hosts, each of which is a network namespace.
