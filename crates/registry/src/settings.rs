//! Every setting's name, range and default, and the document that changes some of them while a service runs.
//! No I/O.
//!
//! A setting is declared once, as a [`Setting`] here. The builders take their defaults from it, and the flag and
//! the live setting of its name are read by it.

pub(crate) mod document;
pub(crate) mod draft;
pub(crate) mod error;
mod fixed;
mod format;
mod key;
mod live;
pub mod value;

pub use fixed::*;
pub use format::Setting;
pub use key::Key;
pub(crate) use key::Scope;
pub use live::*;
