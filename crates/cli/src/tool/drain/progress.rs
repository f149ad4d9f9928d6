//! Showing how a drain gets on: as a bar on a terminal, and otherwise as lines.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use zklb_log::{plural, warn};
use zklb_registry::{Protocol, Record};

use crate::process::terminal::{BARS, print_line};

const LINE_GAP: Duration = Duration::from_secs(1);
/// How long a drain makes no progress before a warning gives the likely cause.
const STALLED_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Progress {
    bar: ProgressBar,
    at_first: u32,
    left: u32,
    /// When a line was last printed, and the number in it.
    printed: (Instant, u32),
    /// When a connection last left. `None` once a stall has been warned of.
    advanced_at: Option<Instant>,
}

impl Progress {
    pub(super) fn begin(record: &Record) -> anyhow::Result<Self> {
        let left = record.unfinished();
        let style = ProgressStyle::with_template(
            "{prefix} {wide_bar:.cyan} {pos}/{len} moved, {eta} to go",
        )?;
        let bar = ProgressBar::new(left.into()).with_style(style.progress_chars("█▌ "));
        let bar = BARS
            .add(bar.with_prefix(record.address.to_string()).with_finish(ProgressFinish::AndClear));
        if record.admitting {
            print_line(format_args!(
                "{} admits until its balancer has had time to notice",
                record.address
            ))?;
        }
        let now = Instant::now();
        Ok(Self { bar, at_first: left, left, printed: (now, left), advanced_at: Some(now) })
    }

    pub(super) fn show(&mut self, record: &Record) -> anyhow::Result<()> {
        let left = record.unfinished();
        if left < std::mem::replace(&mut self.left, left) || record.admitting {
            self.advanced_at = Some(Instant::now());
        } else if self.advanced_at.take_if(|at| at.elapsed() >= STALLED_AFTER).is_some() {
            warn!(
                "none of the last {left} has moved for {STALLED_AFTER:?}; {}",
                cause_of_stall(record)
            );
        }
        self.bar.set_position(self.at_first.saturating_sub(left).into());
        if BARS.is_hidden()
            && self.printed.0.elapsed() >= LINE_GAP
            && self.printed.1 != left
            && left > 0
        {
            print_line(format_args!("{} left on {}", plural(left, "session"), record.address))?;
            self.printed = (Instant::now(), left);
        }
        Ok(())
    }
}

fn cause_of_stall(record: &Record) -> &'static str {
    match record.protocol {
        _ if record.finishing >= record.unfinished() => "what runs on them has yet to end",
        _ if record.keys.is_some() => {
            "their keys may be busy or have nowhere to go; see the server's log"
        }
        Protocol::Framed => "their clients may know no other server with room",
        _ => {
            "a plain stream stays until its client ends it, unless it is asked to leave; give --protocol to the \
             forwarder, or to the listeners of an observed program"
        }
    }
}
