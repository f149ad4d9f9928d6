//! Compiles the Rust snippets of the README and the docs as documentation tests.
#![cfg(doctest)]

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/grpc.md")]
mod grpc {}

#[doc = include_str!("../docs/locks.md")]
mod locks {}

#[doc = include_str!("../docs/election.md")]
mod election {}

#[doc = include_str!("../docs/moves.md")]
mod moves {}

#[doc = include_str!("../docs/policies.md")]
mod policies {}

#[doc = include_str!("../docs/faults.md")]
mod faults {}

#[doc = include_str!("../docs/security.md")]
mod security {}

#[doc = include_str!("../docs/sessions.md")]
mod sessions {}

#[doc = include_str!("../docs/streams.md")]
mod streams {}
