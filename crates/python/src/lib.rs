//! `zklb._native`: zklb's libraries, for the classes in `python/zklb`. `_native.pyi` there has its signatures.
//!
//! Whatever waits is returned as an `Operation`, which Python then runs on its own thread or event loop. No thread of
//! the runtime ever takes the GIL, so busy Python code delays no heartbeat and no renewal of a lease.
#![cfg(target_os = "linux")]

mod arguments;
mod blocks;
mod client;
mod connector;
mod error;
mod feed;
mod held;
mod locks;
mod operation;
mod registration;
mod runtime;
mod task;
mod wakeups;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::blocks::Blocks;
    #[pymodule_export]
    use crate::client::{Client, Session};
    #[pymodule_export]
    use crate::connector::{Claim, Connector};
    #[pymodule_export]
    use crate::feed::Feed;
    #[pymodule_export]
    use crate::held::Held;
    #[pymodule_export]
    use crate::locks::{Lock, Locks};
    #[pymodule_export]
    use crate::operation::Operation;
    #[pymodule_export]
    use crate::registration::{Registration, register};
    #[pymodule_export]
    use crate::runtime::close_all;
    #[pymodule_export]
    use crate::wakeups::Wakeups;
}
