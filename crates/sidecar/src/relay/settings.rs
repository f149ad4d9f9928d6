//! The settings that listeners and forwarders share.

use std::num::NonZeroUsize;
use std::thread::available_parallelism;
use std::time::Duration;

use zklb_registry::settings::{KEEPALIVE, KEEPALIVES};

/// How a [`Listener`](crate::Listener) or a [`Forwarder`](crate::Forwarder) relays.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Relaying {
    pub(crate) threads: NonZeroUsize,
    pub(crate) keepalive: Option<Duration>,
}

impl Default for Relaying {
    fn default() -> Self {
        let threads = available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self { threads, keepalive: (KEEPALIVE.default)() }
    }
}

impl Relaying {
    /// The threads that it starts for this, each with its own streams. The default is one for each core.
    pub fn threads(self, threads: NonZeroUsize) -> Self {
        Self { threads, ..self }
    }

    /// How long a stream is silent before TCP keepalive checks its peers, which have as long again to
    /// answer. From 1 s to 9 h; the default is 30 s.
    pub fn keepalive(self, idle: impl Into<Option<Duration>>) -> Self {
        let within = |idle: Duration| idle.clamp(*KEEPALIVES.start(), *KEEPALIVES.end());
        Self { keepalive: idle.into().map(within), ..self }
    }
}
