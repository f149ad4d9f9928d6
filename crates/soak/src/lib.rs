//! A whole cluster on loopback, under a seeded schedule of faults.
//!
//! The conductor starts an ensemble and the actors, which are programs on the libraries. It
//! strikes them in episodes, and takes a census in the calm after each. All of them append what they see to one
//! history, on one clock. The checks read nothing else.
#![cfg(target_os = "linux")]

mod actors;
mod cast;
mod census;
mod check;
mod command;
mod conductor;
mod history;
mod schedule;
mod stage;
mod summary;

pub use command::main;
