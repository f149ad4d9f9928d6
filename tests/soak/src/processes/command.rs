//! The command line, and the verdict.
#![allow(clippy::print_stdout)]

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use clap::Parser;

use crate::check::check;
use crate::history;
use crate::processes::runner::run;
use crate::processes::workers;
use crate::summary::Summary;

/// The violations that are printed. One cause tends to make many.
const SHOWN: usize = 30;

/// Runs a cluster on this machine under faults, and checks that no promise is broken.
#[derive(Parser)]
#[command(bin_name = "scripts/soak")]
struct Flags {
    /// Fixes the faults, their order and their lengths
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// No phase of faults begins after this time
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Use mutual TLS for sessions, and a password for ZooKeeper
    #[arg(long)]
    secure: bool,
    /// Run nothing, and check the history of an earlier run
    #[arg(long, value_name = "FILE", conflicts_with_all = ["seed", "duration", "secure"])]
    check: Option<PathBuf>,
    /// Keep the history and the logs, as a run that fails does
    #[arg(long)]
    keep: bool,
    #[arg(long, hide = true)]
    worker: Option<String>,
}

/// Runs the command.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    if let Some(spec) = flags.worker {
        return workers::run(&spec).await;
    }
    if let Some(file) = flags.check {
        return judge(&file);
    }
    let folder = tempfile::TempDir::with_prefix("zklb-soak-")?.keep();
    println!("The history and the logs go to {}", folder.display());
    run(&folder, flags.seed, flags.duration, flags.secure).await?;
    judge(&folder.join(history::FILE))?;
    if !flags.keep {
        std::fs::remove_dir_all(folder)?;
    }
    Ok(())
}

fn judge(file: &Path) -> anyhow::Result<()> {
    let history = history::read(file)?;
    let violations = check(&history);
    println!("{}", Summary::of(&history));
    violations.iter().take(SHOWN).for_each(|violation| println!("{violation}"));
    ensure!(violations.is_empty(), "{} violations in {}", violations.len(), file.display());
    println!("No promise was broken.");
    Ok(())
}
