//! The log on stderr: for people, or as a line of JSON for each event.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, fmt};

use crate::process::terminal::Log;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Text,
    Json,
}

impl Format {
    fn layer<W>(self, writer: W) -> Box<dyn Layer<Registry> + Send + Sync>
    where
        W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
    {
        let layer = fmt::layer().with_target(false).with_writer(writer);
        match self {
            Self::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
            Self::Json => layer.json().flatten_event(true).boxed(),
        }
    }
}

/// Starts the log. Dropping the guard writes what is left of it.
pub(crate) fn start(level: LevelFilter, format: Format) -> WorkerGuard {
    // Our session reports what matters; the client library would log every retry.
    let chatter = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let filter = Targets::new().with_default(level).with_target("zookeeper_client", chatter);
    // A stalled reader of the log costs lines of it, and never holds up a session.
    let (log, guard) = NonBlockingBuilder::default().buffered_lines_limit(1024).finish(Log);
    tracing_subscriber::registry().with(format.layer(log)).with(filter).init();
    guard
}

/// Writes why a command failed, whatever the level.
pub(crate) fn last_word(format: Format, cause: &str) {
    match format {
        Format::Text => {
            drop(io::Write::write_fmt(&mut io::stderr(), format_args!("error: {cause}\n")))
        }
        Format::Json => {
            let log = tracing_subscriber::registry().with(format.layer(io::stderr));
            tracing::subscriber::with_default(log, || tracing::error!("{cause}"));
        }
    }
}
