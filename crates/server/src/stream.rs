//! Servers of byte streams, for applications that have a protocol of their own.
//!
//! Each connection has a task, in [`admit`], which admits it and passes it to a [`handler`]. The handler gets a
//! [`guard`] with it, which keeps the stream counted and tells when it should leave. The task stays until the guard is
//! dropped, and cuts the stream off if it is ended first. The [`acceptor`] is the handler that applications use: it
//! wraps socket and guard in a [`counted`] stream.

pub(crate) mod acceptor;
pub(crate) mod admit;
pub(crate) mod adoption;
pub(crate) mod counted;
mod departure;
pub(crate) mod guard;
pub(crate) mod handler;
mod integrations;
mod signals;
