//! A whole run: open the books, keep the processes going until every transfer has ended, and audit.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::{Context, bail, ensure};
use futures_util::future::{select_all, try_join_all};
use rusqlite::Transaction;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use crate::bank::Bank;
use crate::database::Database;
use crate::{Flags, faults, journal};

const TRANSFERS: i64 = 1000;
/// In each bank.
const ACCOUNTS: i64 = 50;
const OPENING_BALANCE: i64 = 1000;
const TOTAL: i64 = 2 * ACCOUNTS * OPENING_BALANCE;
const POLL: Duration = Duration::from_millis(50);

pub async fn all(flags: &Flags) -> anyhow::Result<()> {
    let began = Instant::now();
    let folder = flags.data.display();
    let log = fs::create_dir_all(&flags.data).and_then(|()| {
        File::options().create(true).append(true).open(flags.data.join(faults::LOG))
    });
    let log = log.with_context(|| format!("cannot write to {folder}"))?;
    log.try_lock().with_context(|| format!("another run is using {folder}"))?;
    log.set_len(0)?;

    let journal = journal::open(&flags.data)?;
    for bank in Bank::BOTH {
        bank.open(&flags.data)?.transaction(open_accounts).await?;
    }
    journal.transaction(order_transfers).await?;

    let banks = select_all(Bank::BOTH.map(|bank| Box::pin(supervise_bank(flags, bank))));
    tokio::select! {
        (outcome, ..) = banks => outcome?,
        outcome = try_join_all([(); 2].map(|()| supervise_coordinator(flags, &journal))) => drop(outcome?),
    }
    audit(flags, &journal).await?;
    println!("done in {:.1?}", began.elapsed());
    Ok(())
}

fn open_accounts(db: &Transaction) -> anyhow::Result<()> {
    for id in 1..=ACCOUNTS {
        db.execute("INSERT OR IGNORE INTO accounts VALUES (?, ?, 0)", (id, OPENING_BALANCE))?;
    }
    Ok(())
}

/// Adds the transfers. Every seventh is for more money than there is, so that its payer declines it.
fn order_transfers(db: &Transaction) -> anyhow::Result<()> {
    // No coordinator runs yet, and the last run may have had another ensemble, with other terms.
    db.execute("UPDATE leader SET term = 0", ())?;
    for number in 0..TRANSFERS {
        let amount = if number % 7 == 0 { TOTAL + 1 } else { fastrand::i64(1..100) };
        let a = fastrand::i64(1..=ACCOUNTS);
        let b = fastrand::i64(1..=ACCOUNTS);
        let sign = if fastrand::bool() { 1 } else { -1 };
        db.execute(
            "INSERT INTO transfers (account_a, account_b, amount) VALUES (?, ?, ?)",
            (a, b, sign * amount),
        )?;
    }
    Ok(())
}

/// Starts a process in `role`, and returns it with its stdin. The process ends when either is dropped.
fn start(flags: &Flags, role: &str) -> io::Result<(Child, impl Sized + use<>)> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--role", role, "--zk", &flags.zk, "--data"]).arg(&flags.data);
    let mut child = command.stdin(Stdio::piped()).kill_on_drop(true).spawn()?;
    let stdin = child.stdin.take();
    Ok((child, stdin))
}

/// Starts the bank again whenever it is killed.
async fn supervise_bank(flags: &Flags, bank: Bank) -> anyhow::Result<()> {
    loop {
        let (mut child, _stdin) = start(flags, bank.name())?;
        ensure!(child.wait().await?.code().is_none(), "{} has failed", bank.name());
    }
}

/// Keeps a coordinator running while there is work. If it is paused, it is resumed once a successor has finished the
/// transfers that it inherited.
async fn supervise_coordinator(flags: &Flags, journal: &Database) -> anyhow::Result<()> {
    while count(journal, "NOT IN ('confirmed', 'cancelled')").await? > 0 {
        let (mut child, _stdin) = start(flags, "coordinator")?;
        let pid =
            child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())).context("no process id")?;
        let mut new_at_pause = None;
        let status = loop {
            if let Ok(status) = timeout(POLL, child.wait()).await {
                break status?;
            }
            if fs::read_to_string(flags.data.join(faults::LOG))?.contains(faults::PAUSED) {
                // A leader begins no transfer before it has finished those that it inherits.
                let new = count(journal, "= 'new'").await?;
                if new < *new_at_pause.get_or_insert(new) || new == 0 {
                    kill_process(pid, Signal::CONT)?;
                }
            }
        };
        if status.code().is_some_and(|code| code != 0) {
            bail!("a coordinator has failed");
        }
    }
    Ok(())
}

/// How many transfers have a state that meets `condition`.
async fn count(journal: &Database, condition: &str) -> anyhow::Result<i64> {
    let query = format!("SELECT count(*) FROM transfers WHERE state {condition}");
    journal.transaction(move |db| Ok(db.query_row(&query, (), |row| row.get(0))?)).await
}

/// Every account must hold just what the confirmed transfers make of its opening balance.
async fn audit(flags: &Flags, journal: &Database) -> anyhow::Result<()> {
    let pairs = async |database: &Database, query: &'static str| {
        let read = move |db: &Transaction| {
            let mut query = db.prepare(query)?;
            let rows = query.query_map((), |row| Ok((row.get(0)?, row.get(1)?)))?;
            Ok(rows.collect::<Result<BTreeMap<i64, i64>, _>>()?)
        };
        database.transaction(read).await
    };
    let mut total = 0;
    let mut reserved = 0;
    for (bank, changes) in [
        (
            Bank::A,
            "SELECT account_a, sum(amount) FROM transfers WHERE state = 'confirmed' GROUP BY 1",
        ),
        (
            Bank::B,
            "SELECT account_b, -sum(amount) FROM transfers WHERE state = 'confirmed' GROUP BY 1",
        ),
    ] {
        let ledger = bank.open(&flags.data)?;
        let changes = pairs(journal, changes).await?;
        for (account, balance) in pairs(&ledger, "SELECT id, balance FROM accounts").await? {
            let due = OPENING_BALANCE + changes.get(&account).unwrap_or(&0);
            ensure!(
                balance == due,
                "account {account} of {} has {balance}, not {due}",
                bank.name()
            );
            total += balance;
        }
        reserved +=
            pairs(&ledger, "SELECT id, reserved FROM accounts").await?.values().sum::<i64>();
    }
    let confirmed = count(journal, "= 'confirmed'").await?;
    let cancelled = count(journal, "= 'cancelled'").await?;
    println!("{} transfers: {confirmed} confirmed, {cancelled} cancelled", confirmed + cancelled);
    println!("the banks hold {total}, of which {reserved} is reserved");
    ensure!((total, reserved) == (TOTAL, 0), "that should be {TOTAL} and 0");
    println!("each account has had each confirmed transfer once, and no other");
    Ok(())
}
