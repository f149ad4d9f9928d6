//! Results go to stdout and logs to stderr, both above the live bars when there are any.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{MultiProgress, ProgressDrawTarget};
use serde::Serialize;

/// Draws nothing unless stdout is a terminal.
pub(crate) static BARS: LazyLock<MultiProgress> =
    LazyLock::new(|| MultiProgress::with_draw_target(ProgressDrawTarget::stdout()));

/// Prints a line of results. It fails when the reader has gone, as `head` does.
pub(crate) fn say(line: impl Display) -> io::Result<()> {
    above_bars(|| writeln!(io::stdout(), "{line}"))
}

/// Somebody else's bytes as text, with every control character but those `allowed` spelled out.
pub(crate) fn tame(bytes: &[u8], allowed: &[char]) -> String {
    let spell = |c: char| match steers(c) && !allowed.contains(&c) {
        true => c.escape_debug().to_string(),
        false => c.to_string(),
    };
    String::from_utf8_lossy(bytes).chars().map(spell).collect()
}

/// The first `limit` characters of text from ZooKeeper, tamed.
pub(crate) fn shown(text: &str, limit: usize) -> String {
    tame(String::from_iter(text.chars().take(limit)).as_bytes(), &[])
}

/// One line of JSON that is safe on a terminal too, though JSON itself lets some controls through.
pub(crate) fn json_line(value: &impl Serialize) -> serde_json::Result<String> {
    let spell = |c: char| if steers(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    Ok(serde_json::to_string(value)?.chars().map(spell).collect())
}

/// Controls, and the marks that reverse the text after them.
fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Suspending takes a lock, through which a full stdout pipe would also block the logs.
fn above_bars<T>(write: impl FnOnce() -> T) -> T {
    if io::stdout().is_terminal() { BARS.suspend(write) } else { write() }
}

static MUTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn mute_log() {
    MUTED.store(true, Ordering::Relaxed);
}

pub(crate) struct Log;

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A log that nobody can read is no reason to stop serving.
        if !MUTED.load(Ordering::Relaxed) {
            let _ = above_bars(|| io::stderr().write_all(line));
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
