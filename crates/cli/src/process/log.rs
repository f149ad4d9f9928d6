//! The log: for people, or as a line of JSON for each event.

pub(crate) mod destination;

use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, fmt, reload};

const FLUSH_WITHIN: Duration = Duration::from_secs(1);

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
            Self::Text => layer.with_ansi(destination::is_terminal()).boxed(),
            Self::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
        }
    }
}

/// The running log.
struct Log {
    queue: NonBlocking,
    format: Mutex<Format>,
    set_format: Box<dyn Fn(Format) + Send + Sync>,
    set_level: Box<dyn Fn(LevelFilter) + Send + Sync>,
}

static LOG: OnceLock<Log> = OnceLock::new();

/// Starts the log on stderr. Dropping the guard writes what is left of it.
pub(crate) fn start(level: LevelFilter, format: Format) -> WorkerGuard {
    // A stalled reader of the log costs lines of it, and never holds up a session.
    let (queue, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(1024).finish(destination::Writer);
    let (layer, formats) = reload::Layer::new(format.layer(queue.clone()));
    let (filter, filters) = reload::Layer::new(filter(level));
    // A span's fields are formatted once, when it begins, by the first layer of each format. These two do that without
    // colours, so that the format and the destination can change while a role's span lasts.
    let span_fields = fmt::layer().with_ansi(false).with_writer(io::sink);
    let span_fields = span_fields.and_then(Format::Json.layer(io::sink));
    tracing_subscriber::registry().with(span_fields.and_then(layer)).with(filter).init();
    let _ = LOG.set(Log {
        queue: queue.clone(),
        format: format.into(),
        set_format: Box::new(move |format| drop(formats.reload(format.layer(queue.clone())))),
        set_level: Box::new(move |level| drop(filters.reload(self::filter(level)))),
    });
    guard
}

/// Changes the level, the format or both of the running log, and fits its colours to its destination.
pub(crate) fn adjust(level: Option<LevelFilter>, format: Option<Format>) {
    let Some(log) = LOG.get() else { return };
    level.inspect(|level| (log.set_level)(*level));
    let mut current = log.format.lock();
    *current = format.unwrap_or(*current);
    (log.set_format)(*current);
}

/// Appends the log to the file at `path` from now on.
pub(crate) fn use_file(path: &Path) -> anyhow::Result<()> {
    destination::use_file(path)
        .with_context(|| format!("cannot open {} for --log-file", path.display()))?;
    adjust(None, None);
    Ok(())
}

/// Writes what is queued, and then has the log go to syslog, unless it has a file. Returns whether it now does.
pub(crate) async fn leave_stderr() -> io::Result<bool> {
    let before = destination::flushes();
    // The log's thread flushes when it has emptied its queue, even of nothing.
    LOG.get().inspect(|log| drop(log.queue.clone().write(&[])));
    let flushed = async {
        while destination::flushes() == before {
            sleep(Duration::from_millis(1)).await;
        }
    };
    let _ = timeout(FLUSH_WITHIN, flushed).await;
    destination::leave_stderr().inspect(|_| adjust(None, None))
}

fn filter(level: LevelFilter) -> Targets {
    // zklb logs what matters, at a limited rate. Its libraries would log every retry, and whatever a peer provokes.
    let libraries = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    Targets::new().with_default(libraries).with_target("zklb", level)
}

/// Writes why a command failed to stderr, and to the log if that is elsewhere, whatever the level.
pub(crate) fn report_failure(format: Format, cause: &str) {
    let log_to = |layer: Box<dyn Layer<Registry> + Send + Sync>| {
        tracing::subscriber::with_default(tracing_subscriber::registry().with(layer), || {
            tracing::error!("{cause}")
        });
    };
    if !destination::is_stderr() {
        log_to(format.layer(|| destination::Writer));
    }
    match format {
        Format::Text => drop(writeln!(io::stderr(), "error: {cause}")),
        Format::Json => log_to(format.layer(io::stderr)),
    }
}
