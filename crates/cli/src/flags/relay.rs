//! The flags of both commands that relay.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Context;
use zklb_registry::settings;
use zklb_sidecar::Relaying;

use crate::flags::{OrOff, SettingFlag, parser};

#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct RelayFlags {
    /// The threads that relay [default: one for each core]
    #[arg(long, env = "ZKLB_THREADS", value_name = "N", value_parser = threads)]
    pub(crate) threads: Option<NonZeroUsize>,

    /// How long a stream is silent before TCP keepalive checks its peers, or off
    #[arg(setting = &settings::KEEPALIVE, value_parser = parser(&settings::KEEPALIVE))]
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
