//! A client's decisions: where a session goes, and when it moves of its own accord.

pub(crate) mod affinity;
pub(crate) mod contact;
pub(crate) mod guess;
pub(crate) mod pick;
pub(crate) mod policy;
pub(crate) mod roster;
pub(crate) mod timing;
pub(crate) mod water_filling;
pub(crate) mod wave;
