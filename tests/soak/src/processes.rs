//! The soak itself, on real processes and a real ensemble.
//!
//! The conductor starts the ensemble and the actors, which are programs on the libraries. It strikes them in
//! episodes, and takes a census in the calm after each.

mod actors;
mod command;
mod conductor;
mod stage;

pub use command::main;
