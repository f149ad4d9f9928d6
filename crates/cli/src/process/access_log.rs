//! The access log. Connections append their lines to a buffer, and a thread of its own writes that out, so no disk
//! ever holds them up.

mod output;

use std::fmt::Display;
use std::io;
use std::mem;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use parking_lot::{Condvar, Mutex};
use serde::{Serialize, Serializer};
use zklb_log::access::{self, Connection, Ending};
use zklb_log::warn;

use self::output::Output;

/// The limit on buffered bytes, which is about 20,000 lines. As much again may be in the write that is under way.
const MAX_BUFFERED: usize = 4 << 20;
/// Lines are collected for this long and written together, since waking a thread for each would cost more than the line
/// does.
const BATCH: Duration = Duration::from_millis(50);
/// How long an exit waits for the last lines to be written.
const FLUSH_WITHIN: Duration = Duration::from_secs(2);

static DROPPED: AtomicU64 = AtomicU64::new(0);
static QUEUE: OnceLock<Arc<Queue>> = OnceLock::new();

/// Has the file opened again before its next line, if there is an access log.
pub(crate) fn reopen() {
    QUEUE.get().inspect(|queue| queue.submit(|work| work.reopen = true));
}

/// The lines that have been lost to a slow or failing destination.
pub(crate) fn dropped() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

/// The open access log. Dropping it writes the lines that are still buffered.
pub(crate) struct AccessLog {
    queue: Arc<Queue>,
    /// Disconnects when the writer thread has ended.
    finished: mpsc::Receiver<()>,
}

#[derive(Default)]
struct Queue {
    work: Mutex<Work>,
    has_work: Condvar,
}

#[derive(Default, PartialEq)]
struct Work {
    lines: Vec<u8>,
    reopen: bool,
    finish: bool,
}

/// Scripts rely on these keys.
#[derive(Serialize)]
struct Line<'a> {
    started: Text<'a>,
    duration_ms: u64,
    service: &'a str,
    client: SocketAddr,
    server: Option<Text<'a>>,
    bytes_in: u64,
    bytes_out: u64,
    end: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    session: Option<Text<'a>>,
}

/// Serializes a value as the string that it displays as.
struct Text<'a>(&'a dyn Display);

impl Serialize for Text<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self.0)
    }
}

/// The time that was `age` ago, in UTC.
pub(crate) fn timestamp(age: Duration) -> impl Display {
    let then = SystemTime::now().checked_sub(age).unwrap_or(SystemTime::UNIX_EPOCH);
    humantime::format_rfc3339_millis(then.max(SystemTime::UNIX_EPOCH))
}

impl AccessLog {
    /// Logs the process's connections to `path`.
    pub(crate) fn open(path: &Path) -> anyhow::Result<Self> {
        let output = Output::open(path)
            .with_context(|| format!("cannot open {} for --access-log", path.display()))?;
        let queue = Arc::<Queue>::default();
        let (running, finished) = mpsc::channel();
        let writer = queue.clone();
        let sink = QUEUE.get_or_init(|| queue.clone());
        thread::Builder::new().name("access-log".into()).spawn(move || {
            writer.write_to(output);
            drop::<mpsc::Sender<()>>(running);
        })?;
        access::send_to(move |connection, ending| sink.append(connection, ending));
        Ok(Self { queue, finished })
    }
}

impl Drop for AccessLog {
    fn drop(&mut self) {
        self.queue.submit(|work| work.finish = true);
        if self.finished.recv_timeout(FLUSH_WITHIN) == Err(mpsc::RecvTimeoutError::Timeout) {
            warn!(
                "exiting without the access log's last lines, which could not be written in time"
            );
        }
    }
}

impl Queue {
    fn submit(&self, change: impl FnOnce(&mut Work)) {
        change(&mut self.work.lock());
        self.has_work.notify_one();
    }

    fn append(&self, connection: &Connection<'_>, ending: Ending) {
        let Connection { service, arrival, server, session, volume } = *connection;
        let duration = arrival.at.elapsed();
        let line = Line {
            started: Text(&timestamp(duration)),
            duration_ms: duration.as_millis() as u64,
            service,
            client: arrival.client,
            server: server.map(Text),
            bytes_in: volume.bytes_in,
            bytes_out: volume.bytes_out,
            end: Text(&ending),
            session: session.map(Text),
        };
        self.submit(|Work { lines, .. }| {
            let length = lines.len();
            if length < MAX_BUFFERED && serde_json::to_writer(&mut *lines, &line).is_ok() {
                lines.push(b'\n');
            } else {
                lines.truncate(length);
                count_dropped(1, &io::Error::other("the file takes them too slowly"));
            }
        });
    }

    fn write_to(&self, mut output: Output) {
        loop {
            self.has_work.wait_while(&mut self.work.lock(), |work| *work == Work::default());
            thread::sleep(BATCH);
            let Work { lines, reopen, finish } = mem::take(&mut *self.work.lock());
            // The file is reopened before the write, since whoever sent the signal may be about to compress the old
            // file.
            if reopen && let Err(error) = output.reopen() {
                warn!(
                    "the access log goes on in its old file, since it cannot open a new one: {error}"
                );
            }
            if let Err((lost, error)) = output.write(&lines) {
                count_dropped(lost, &error);
            }
            if finish {
                return;
            }
        }
    }
}

fn count_dropped(lines: u64, cause: &io::Error) {
    let total = DROPPED.fetch_add(lines, Ordering::Relaxed) + lines;
    warn!("dropping lines of the access log, {total} so far: {cause}");
}
