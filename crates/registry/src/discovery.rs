//! A client's list of servers, kept up to date and through outages.

pub(crate) mod cache;
pub(crate) mod directory;
pub(crate) mod listeners;
pub(crate) mod reader;
pub(crate) mod state;
