//! The command behind `scripts/simulate`.

use std::io::{self, ErrorKind, Write, stderr, stdout};
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, ensure};
use clap::Parser;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;
use zklb_sim::{keys, soak};
use zklb_soak::check::check_sessions;
use zklb_soak::history::{Entry, Event, now};
use zklb_soak::summary::Summary;

/// The violations that are printed for one seed. One cause tends to make many.
const SHOWN: usize = 10;
const STEPS_OF_KEYS: usize = 30;

/// Runs real clients and servers on a simulated network under faults, and checks that no promise is broken.
#[derive(Parser)]
#[command(bin_name = "scripts/simulate")]
struct Flags {
    /// Fixes the whole run: the network, the faults and every random choice
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Runs each seed from A up to but not including B, on all cores
    #[arg(long, value_name = "A..B", value_parser = range, conflicts_with_all = ["seed", "history", "log"])]
    seeds: Option<Range<u64>>,
    /// Runs keys with one owner through moves and faults, in place of plain sessions
    #[arg(long, conflicts_with = "history")]
    keys: bool,
    /// Prints the history as JSON lines, in place of its summary
    #[arg(long)]
    history: bool,
    /// Prints what every host logs to stderr, from this level up, such as warn, info or debug
    #[arg(long, value_name = "LEVEL")]
    log: Option<LevelFilter>,
}

fn range(text: &str) -> anyhow::Result<Range<u64>> {
    let ends =
        text.split_once("..").and_then(|(a, b)| a.trim().parse().ok().zip(b.trim().parse().ok()));
    let (first, end) = ends.context("write two whole numbers, such as 0..100")?;
    ensure!(first < end, "it has no seed in it, since the second number is left out");
    Ok(first..end)
}

fn main() -> anyhow::Result<()> {
    let flags = Flags::parse();
    if let Some(seeds) = flags.seeds {
        return sweep(seeds, if flags.keys { run_keys } else { run_sessions });
    }
    if let Some(level) = flags.log {
        let clock: fn(&mut Writer<'_>) -> _ = |line| write!(line, "{:.3}", now());
        tracing_subscriber::fmt()
            .with_writer(stderr)
            .with_max_level(level)
            .with_ansi(false)
            .log_internal_errors(false)
            .with_timer(clock)
            .init();
    }
    if flags.keys {
        return sweep(flags.seed..flags.seed.saturating_add(1), run_keys);
    }
    let history = soak::run(flags.seed);
    match print(&flags, &history) {
        // The reader has closed the pipe, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
        printed => printed?,
    }
    ensure!(keeps_its_promises(flags.seed, &history), "a promise was broken");
    _ = writeln!(stderr(), "No promise was broken.");
    Ok(())
}

fn print(flags: &Flags, history: &[Entry]) -> io::Result<()> {
    let seed = flags.seed;
    let mut out = stdout().lock();
    if flags.history {
        history.iter().try_for_each(|entry| writeln!(out, "{}", serde_json::to_string(entry)?))
    } else {
        writeln!(out, "Seed {seed}: {}\n{}", soak::network(seed), Summary::of(history))
    }
}

/// Runs one seed. Returns its number of faults, and whether it has kept its promises.
type Run = fn(u64) -> (usize, bool);

fn run_sessions(seed: u64) -> (usize, bool) {
    let history = soak::run(seed);
    let faults = history.iter().filter(|it| matches!(it.event, Event::Injected(_))).count();
    (faults, keeps_its_promises(seed, &history))
}

fn run_keys(seed: u64) -> (usize, bool) {
    let keys::Outcome { faults, violations, .. } = keys::run(seed, STEPS_OF_KEYS);
    violations.iter().take(SHOWN).for_each(|violation| eprintln!("seed {seed}: {violation}"));
    (faults, violations.is_empty())
}

fn sweep(seeds: Range<u64>, run: Run) -> anyhow::Result<()> {
    let runs = seeds.end - seeds.start;
    let left = Mutex::new(seeds);
    let next = || left.lock().unwrap().next();
    let faults = Mutex::new(0);
    let failed = Mutex::new(Vec::new());
    let work = || {
        while let Some(seed) = next() {
            let (struck, is_sound) = catch_unwind(|| run(seed)).unwrap_or((0, false));
            *faults.lock().unwrap() += struck;
            if !is_sound {
                failed.lock().unwrap().push(seed);
            }
        }
    };
    let cores = thread::available_parallelism()?.get();
    thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));

    let mut failed = failed.into_inner()?;
    failed.sort_unstable();
    println!("{runs} runs, {} faults", faults.into_inner()?);
    ensure!(failed.is_empty(), "these seeds fail, and --seed repeats each: {failed:?}");
    eprintln!("No promise was broken.");
    Ok(())
}

/// Prints the violations, if there are any.
fn keeps_its_promises(seed: u64, history: &[Entry]) -> bool {
    let violations = check_sessions(history);
    violations.iter().take(SHOWN).for_each(|violation| eprintln!("seed {seed}: {violation}"));
    violations.is_empty()
}
