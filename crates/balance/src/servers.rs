//! What one client knows of each server.

pub(crate) mod candidate;
pub(crate) mod clock_offset;
pub(crate) mod count_history;
pub(crate) mod estimate;
pub(crate) mod ewma;
pub(crate) mod table;
