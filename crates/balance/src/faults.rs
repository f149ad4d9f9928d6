//! Keeping calls away from servers that fail: circuit breakers and the retry budget.

pub(crate) mod breaker;
pub(crate) mod budget;
pub(crate) mod hang_up;
pub(crate) mod recovery;
pub(crate) mod window;
