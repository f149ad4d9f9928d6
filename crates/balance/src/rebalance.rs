//! A server's decisions: its fair share, and the offers by which it sheds the excess.

pub(crate) mod offer;
pub(crate) mod parts;
pub(crate) mod reconnects;
pub(crate) mod review;
pub(crate) mod selection;
pub(crate) mod share;
pub(crate) mod steering;
