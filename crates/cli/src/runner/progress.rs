//! Where this runner's sessions are: live bars on a terminal, and otherwise a line per change.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::time::Duration;

use indicatif::style::TemplateError;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::sleep;
use zklb_client::{Address, Client};

use super::summary::Stats;
use crate::process::terminal::{BARS, print_line};

const BAR_PERIOD: Duration = Duration::from_millis(100);
const LINE_PERIOD: Duration = Duration::from_millis(500);

pub(super) struct Progress<'a> {
    client: &'a Client,
    wanted: u32,
    style: ProgressStyle,
    totals: ProgressBar,
    bars: BTreeMap<Address, ProgressBar>,
    last_line: String,
}

impl<'a> Progress<'a> {
    pub(super) fn new(client: &'a Client, wanted: u32) -> Result<Self, TemplateError> {
        let style = ProgressStyle::with_template("{prefix:21} {pos:>6} {wide_bar:.cyan}")?
            .progress_chars("█▌ ");
        let totals = BARS
            .add(ProgressBar::no_length().with_style(ProgressStyle::with_template("{wide_msg}")?));
        Ok(Self { client, wanted, style, totals, bars: BTreeMap::new(), last_line: String::new() })
    }

    pub(super) async fn follow(&mut self, stats: &RefCell<Stats>) -> io::Result<Infallible> {
        loop {
            if BARS.is_hidden() {
                sleep(LINE_PERIOD).await;
                self.print_if_changed()?;
            } else {
                self.draw_bars(&stats.borrow());
                sleep(BAR_PERIOD).await;
            }
        }
    }

    /// Leaves the final placement as a line.
    pub(super) fn finish(mut self) -> io::Result<()> {
        self.bars.values().chain([&self.totals]).for_each(ProgressBar::finish_and_clear);
        self.print_if_changed()
    }

    fn print_if_changed(&mut self) -> io::Result<()> {
        let servers = self.client.sessions_by_server();
        let shares: String =
            servers.iter().map(|(server, held)| format!("  {server}={held}")).collect();
        let line = format!("{}{shares}", self.headline(&servers));
        if line != self.last_line {
            print_line(&line)?;
            self.last_line = line;
        }
        Ok(())
    }

    fn draw_bars(&mut self, stats: &Stats) {
        let servers = self.client.sessions_by_server();
        let headline = self.headline(&servers);
        let answered = stats.answers();
        let failed = stats.errors;
        self.totals
            .set_message(format!("{headline}, {answered} requests answered, {failed} failed"));

        self.bars.retain(|address, _| servers.iter().any(|(server, _)| server == address));
        // A full bar is at least twice the fair share, so that bars visibly grow when another server dies.
        let scale = servers
            .iter()
            .map(|(_, held)| *held)
            .fold(2 * self.wanted / servers.len().max(2) as u32, u32::max);
        for (row, (server, held)) in (1..).zip(servers) {
            let bar = self.bars.entry(server).or_insert_with_key(|server| {
                let bar = ProgressBar::no_length()
                    .with_style(self.style.clone())
                    .with_finish(ProgressFinish::AndClear);
                BARS.insert(row, bar.with_prefix(server.to_string()))
            });
            bar.set_length(scale.max(1).into());
            bar.set_position(held.into());
        }
    }

    fn headline(&self, servers: &[(Address, u32)]) -> String {
        format!("{} of {} sessions", servers.iter().map(|(_, held)| held).sum::<u32>(), self.wanted)
    }
}
