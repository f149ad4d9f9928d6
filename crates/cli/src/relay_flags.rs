//! The flags of both commands that relay.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Context;
use zklb_registry::value::{BadValue, or_off};
use zklb_sidecar::Relaying;

use crate::flags::{OrOff, time_in};

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct RelayFlags {
    /// The threads that relay [default: one for each core]
    #[arg(long, env = "ZKLB_THREADS", value_name = "N", value_parser = threads)]
    threads: Option<NonZeroUsize>,

    /// How long a stream is silent before TCP keepalive checks its peers, or off
    #[arg(long, env = "ZKLB_KEEPALIVE", value_name = "TIME", default_value = "30s", value_parser = or_off(keepalive))]
    keepalive: OrOff<Duration>,
}

impl RelayFlags {
    pub(crate) const NAMES: &[&str] = &["threads", "keepalive"];

    pub(crate) fn settings(&self) -> Relaying {
        self.threads
            .into_iter()
            .fold(Relaying::default().keepalive(self.keepalive), Relaying::threads)
    }
}

fn threads(text: &str) -> anyhow::Result<NonZeroUsize> {
    let threads = text.trim().parse().ok().filter(|threads: &NonZeroUsize| threads.get() <= 1024);
    threads.context("write a whole number from 1 to 1024")
}

fn keepalive(text: &str) -> Result<Duration, BadValue> {
    time_in(Duration::from_secs(1)..=Duration::from_hours(9))(text)
}
