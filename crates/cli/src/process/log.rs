//! The log on stderr: for people, or as a line of JSON for each event.

use std::io::{self, IsTerminal};
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, fmt, reload};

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

type Adjust = Box<dyn Fn(Option<LevelFilter>, Option<Format>) + Send + Sync>;

static ADJUST: OnceLock<Adjust> = OnceLock::new();

/// Starts the log. Dropping the guard writes what is left of it.
pub(crate) fn start(level: LevelFilter, format: Format) -> WorkerGuard {
    // A stalled reader of the log costs lines of it, and never holds up a session.
    let (log, guard) = NonBlockingBuilder::default().buffered_lines_limit(1024).finish(Log);
    let (layer, formats) = reload::Layer::new(format.layer(log.clone()));
    let (filter, filters) = reload::Layer::new(filter(level));
    tracing_subscriber::registry().with(layer).with(filter).init();
    let _ = ADJUST.set(Box::new(move |level, format| {
        let _ = level.map(|level| filters.reload(self::filter(level)));
        let _ = format.map(|format| formats.reload(format.layer(log.clone())));
    }));
    guard
}

/// Changes the level, the format or both of the running log.
pub(crate) fn adjust(level: Option<LevelFilter>, format: Option<Format>) {
    ADJUST.get().inspect(|adjust| adjust(level, format));
}

fn filter(level: LevelFilter) -> Targets {
    // zklb logs what matters of its ZooKeeper session. The client library would also log every retry.
    let library = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    Targets::new().with_default(level).with_target(zklb_zk::LIBRARY_LOG_TARGET, library)
}

/// Writes why a command failed, whatever the level.
pub(crate) fn report_failure(format: Format, cause: &str) {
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
