//! Results go to stdout and logs to stderr, both above the live bars when there are any.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use indicatif::HumanBytes;
use indicatif::{MultiProgress, ProgressDrawTarget};
use serde::Serialize;
use zklb_registry::WorkUnit;

/// The most characters that are shown of why a program is down.
pub(crate) const MAX_CAUSE: usize = 200;

/// The progress bars. They draw nothing unless stdout is a terminal.
pub(crate) static BARS: LazyLock<MultiProgress> =
    LazyLock::new(|| MultiProgress::with_draw_target(ProgressDrawTarget::stdout()));

/// Prints a line of results. It fails when the reader has gone, as `head` does.
pub(crate) fn print_line(line: impl Display) -> io::Result<()> {
    above_bars(|| writeln!(io::stdout(), "{line}"))
}

/// Turns untrusted bytes into text that is safe on a terminal, by escaping every control character except `allowed`.
pub(crate) fn escape_controls(bytes: &[u8], allowed: &[char]) -> String {
    let escape = |c: char| match is_control(c) && !allowed.contains(&c) {
        true => c.escape_debug().to_string(),
        false => c.to_string(),
    };
    String::from_utf8_lossy(bytes).chars().map(escape).collect()
}

/// The first `limit` characters of untrusted text, with control characters escaped.
pub(crate) fn excerpt(text: &str, limit: usize) -> String {
    escape_controls(String::from_iter(text.chars().take(limit)).as_bytes(), &[])
}

/// One line of JSON that is safe on a terminal too, though JSON itself lets some controls through.
pub(crate) fn json_line(value: &impl Serialize) -> serde_json::Result<String> {
    let escape =
        |c: char| if is_control(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    Ok(serde_json::to_string(value)?.chars().map(escape).collect())
}

/// Whether `c` is a control character, or a bidirectional mark that can reorder the text after it.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Hides the bars during `write`. That takes a lock, through which a full pipe on stdout would block the log too, so it
/// is done only on a terminal.
pub(super) fn above_bars<T>(write: impl FnOnce() -> T) -> T {
    if io::stdout().is_terminal() { BARS.suspend(write) } else { write() }
}

/// A `rate` of work, for a table.
pub(crate) fn describe_work(unit: WorkUnit, rate: f64) -> String {
    let decimals = if rate < 100.0 { 3 } else { 0 };
    match unit {
        WorkUnit::Busy => format!("{rate:.decimals$} busy"),
        WorkUnit::Bytes => format!("{}/s", HumanBytes(rate as u64)),
        WorkUnit::Reported => format!("{rate:.decimals$}"),
    }
}
