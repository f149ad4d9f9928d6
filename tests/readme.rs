//! Compiles the README's Rust snippets as documentation tests.
#![cfg(doctest)]
#![doc = include_str!("../README.md")]
