//! A bank, which is a participant in the transaction. It keeps a row for each transfer that it has heard of, and
//! changes that row in the same local transaction as the money. That makes each call safe to repeat, and safe to arrive
//! late.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use rusqlite::{OptionalExtension, Transaction};
use serde::{Deserialize, Serialize};
use zklb_server::{Concurrent, Method, Request, Server, Service, Typed};

use crate::database::Database;
use crate::faults::{BankFaults, Moment};

/// `reserved` is the part of `balance` that is promised to transfers.
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS accounts (
        id INTEGER PRIMARY KEY, balance INTEGER NOT NULL, reserved INTEGER NOT NULL CHECK (reserved BETWEEN 0 AND balance));
    CREATE TABLE IF NOT EXISTS branches (transfer INTEGER PRIMARY KEY, state INTEGER NOT NULL)";

#[derive(Clone, Copy, PartialEq)]
pub enum Bank {
    A,
    B,
}

impl Bank {
    pub const BOTH: [Self; 2] = [Self::A, Self::B];

    pub fn name(self) -> &'static str {
        match self {
            Self::A => "bank-a",
            Self::B => "bank-b",
        }
    }

    pub fn open(self, folder: &Path) -> anyhow::Result<Database> {
        Database::open(&folder.join(self.name()).with_extension("db"), SCHEMA)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// Promise to make the change, if that is possible.
    Try,
    /// Make the change. This cannot be refused.
    Confirm,
    /// Take the promise back, or never give it.
    Cancel,
}

/// One phase of one bank's half of a transfer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Call {
    pub phase: Phase,
    pub transfer: i64,
    pub account: i64,
    /// Negative for the account that pays.
    pub change: i64,
}

impl Method for Call {
    type Reply = State;

    fn is_idempotent(&self) -> bool {
        true
    }
}

/// The state of one bank's half of a transfer. The table holds its number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    Promised = 0,
    Declined = 1,
    Confirmed = 2,
    Cancelled = 3,
    CancelledBeforeTry = 4,
}

impl State {
    const ALL: [Self; 5] = [
        Self::Promised,
        Self::Declined,
        Self::Confirmed,
        Self::Cancelled,
        Self::CancelledBeforeTry,
    ];
}

pub async fn serve(bank: Bank, service: Service, folder: &Path) -> anyhow::Result<()> {
    let ledger = bank.open(folder)?;
    let faults = Arc::new(BankFaults::next(bank, folder)?);
    let handler = Typed::new(move |call: Call, _: Request| {
        let ledger = ledger.clone();
        let faults = faults.clone();
        async move {
            let inside = faults.clone();
            let work = move |db: &Transaction| {
                apply(db, bank, call).inspect(|_| inside.reach(call.phase, Moment::Before))
            };
            let state = ledger.transaction(work).await?;
            faults.reach(call.phase, Moment::After);
            Ok(state)
        }
    });
    let server = Server::builder().register(service).stateless(true).bind(0).await?;
    server.serve(move |_| Concurrent::new(handler.clone(), 64), std::future::pending()).await;
    Ok(())
}

fn apply(
    db: &Transaction,
    bank: Bank,
    Call { phase, transfer, account, change }: Call,
) -> anyhow::Result<State> {
    let known = db
        .query_row("SELECT state FROM branches WHERE transfer = ?", [transfer], |row| row.get(0))
        .optional()?;
    let known = known
        .map(|state: u8| State::ALL.get(usize::from(state)).copied().context("an unknown state"))
        .transpose()?;
    let held = change.min(0).saturating_neg();
    // Changes nothing, and returns false, if there is no such account or too little in it.
    let adjust = |balance: i64, reserved: i64| {
        let update = "UPDATE accounts SET balance = balance + ?2, reserved = reserved + ?3
                      WHERE id = ?1 AND reserved + ?3 <= balance + ?2";
        db.execute(update, (account, balance, reserved)).map(|rows| rows == 1)
    };
    let state = match (known, phase) {
        (None, Phase::Try) if adjust(0, held)? => State::Promised,
        (None, Phase::Try) => State::Declined,
        (Some(State::Promised), Phase::Confirm) if adjust(change, -held)? => State::Confirmed,
        (Some(State::Promised), Phase::Cancel) if adjust(0, -held)? => State::Cancelled,
        // The transfer's try may still be on the way. Without this row, that try would reserve money for ever.
        (None, Phase::Cancel) => State::CancelledBeforeTry,
        (Some(state @ State::CancelledBeforeTry), Phase::Try) => {
            println!(
                "{} refuses the try of transfer {transfer}, which comes after its cancel",
                bank.name()
            );
            state
        }
        // A repeated call changes nothing, and gets the current state.
        (Some(state), Phase::Try)
        | (Some(state @ State::Confirmed), Phase::Confirm)
        | (
            Some(state @ (State::Declined | State::Cancelled | State::CancelledBeforeTry)),
            Phase::Cancel,
        ) => state,
        _ => bail!("transfer {transfer} is {known:?}, and cannot take a {phase:?}"),
    };
    db.execute("INSERT OR REPLACE INTO branches VALUES (?, ?)", (transfer, state as u8))?;
    Ok(state)
}
