//! The kinds of lock, each built on the waiting [queue](crate::queue).

pub(crate) mod latch;
pub(crate) mod mutex;
pub(crate) mod semaphore;
