//! Compiles the Rust snippets of the README and the docs as documentation tests.
#![cfg(doctest)]

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/guides/locks.md")]
mod locks {}

#[doc = include_str!("../docs/guides/election.md")]
mod election {}

#[doc = include_str!("../docs/guides/policies.md")]
mod policies {}

#[doc = include_str!("../docs/guides/faults.md")]
mod faults {}

#[doc = include_str!("../docs/operating/security.md")]
mod security {}

#[doc = include_str!("../docs/guides/sessions.md")]
mod sessions {}

#[doc = include_str!("../docs/guides/keys.md")]
mod keys {}

#[doc = include_str!("../docs/guides/rust-servers.md")]
mod rust_servers {}
