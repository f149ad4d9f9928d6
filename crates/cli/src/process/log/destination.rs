//! Where the log's lines go: to stderr, to a file, or to syslog.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use crate::process::terminal::above_bars;

const SYSLOG: &str = "/dev/log";
/// The facility `daemon`, with the severity `notice`. Each line names its own level.
const PRIORITY: u8 = 29;

enum Destination {
    Stderr,
    File(PathBuf, File),
    Syslog(UnixDatagram),
}

/// A writer clones the destination, so that one which is stalled holds nobody else up.
static DESTINATION: LazyLock<Mutex<Arc<Destination>>> =
    LazyLock::new(|| Mutex::new(Destination::Stderr.into()));
static MUTED: AtomicBool = AtomicBool::new(false);
static FLUSHES: AtomicU64 = AtomicU64::new(0);

fn current() -> Arc<Destination> {
    DESTINATION.lock().clone()
}

/// Opens a log for appending. Clients' addresses are not for every user to read.
pub(crate) fn open_for_appending(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o640).open(path)
}

pub(super) fn use_file(path: &Path) -> io::Result<()> {
    *DESTINATION.lock() = Destination::File(path.into(), open_for_appending(path)?).into();
    Ok(())
}

/// Sends the lines to syslog from now on, if they went to stderr. Returns whether they did.
pub(super) fn leave_stderr() -> io::Result<bool> {
    if !is_stderr() {
        return Ok(false);
    }
    *DESTINATION.lock() = Destination::Syslog(UnixDatagram::unbound()?).into();
    Ok(true)
}

/// Opens the file again, if there is one.
pub(crate) fn reopen() -> io::Result<()> {
    if let Destination::File(path, _) = &*current() { use_file(path) } else { Ok(()) }
}

pub(super) fn is_stderr() -> bool {
    matches!(*current(), Destination::Stderr)
}

pub(super) fn is_terminal() -> bool {
    is_stderr() && io::stderr().is_terminal()
}

/// Discards the lines from now on.
pub(crate) fn mute() {
    MUTED.store(true, Ordering::Relaxed);
}

/// How often the log's thread has written all that was queued.
pub(super) fn flushes() -> u64 {
    FLUSHES.load(Ordering::Acquire)
}

/// Writes each line to the destination of the moment.
pub(crate) struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A log that nobody can read is no reason to stop serving.
        let _ = match &*current() {
            _ if MUTED.load(Ordering::Relaxed) => Ok(()),
            Destination::Stderr => above_bars(|| io::stderr().write_all(line)),
            Destination::File(_, file) => (&*file).write_all(line),
            Destination::Syslog(socket) => {
                let header = format!("<{PRIORITY}>zklb[{}]: ", std::process::id());
                socket
                    .send_to(&[header.as_bytes(), line.trim_ascii_end()].concat(), SYSLOG)
                    .map(drop)
            }
        };
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        FLUSHES.fetch_add(1, Ordering::Release);
        Ok(())
    }
}
