//! A server's decisions on rebalancing: its fair share, and the offers by which it sheds the excess.
//!
//! [`review`] has the rules. It works out the [`share`], and its plan yields the terms of each [`offer`]. For streams,
//! [`reconnects`] adds rules and [`selection`] gives the order. [`work`] has the rules for a server that is balanced by
//! work. [`steering`] is for a server behind HAProxy, which asks for a weight instead of moving connections.

pub(crate) mod offer;
pub(crate) mod parts;
pub(crate) mod reconnects;
pub(crate) mod review;
pub(crate) mod selection;
pub(crate) mod share;
pub(crate) mod steering;
pub(crate) mod work;
