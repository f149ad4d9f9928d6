//! One typed configuration for each role, filled from flags, `ZKLB_*` variables and the agent's file.
//!
//! A setting is declared once, as a field of a struct that derives [`clap::Args`]. The field gives its name, variable,
//! default, parser and help. A role's configuration is such a struct, made of its own settings and of the groups that it
//! shares with other roles. Everything else is derived from which structs contain a setting: the headings of `--help`,
//! the refusal of a flag that is for another role, the keys of the agent's file, and the page of reference.
//!
//! A configuration is made in three steps, which are the same for a command line and for a table of the agent's file.
//!
//! 1. [`sources::Sources`] holds each setting's parsed value, and knows which ones were given explicitly.
//! 2. [`server::ServerConfig::read`] or [`client::ClientConfig::read`] picks the role, fills its struct, and checks that
//!    the settings go together.
//! 3. The struct becomes the libraries' builders. Only this step opens files, such as certificates.
//!
//! A step fails with an [`error::ConfigError`], which names the setting at fault, so the agent can report its line.

pub(crate) mod agent;
pub(crate) mod client;
pub(crate) mod command_line;
mod database;
pub(crate) mod error;
mod escapes;
pub(crate) mod role;
mod secret;
pub(crate) mod server;
pub(crate) mod shared;
pub(crate) mod sidecar;
pub(crate) mod sources;
mod tls;
pub(crate) mod values;
mod variables;
pub(crate) mod zookeeper;
