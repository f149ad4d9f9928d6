//! The coordinators' shared record of each transfer. Only the latest leader can write to it.

use std::path::Path;

use rusqlite::{Params, Transaction};

use crate::database::Database;

/// Bank A's account gains `amount`, which may be negative, and bank B's loses it. A transfer goes from `new` to
/// `trying`, and then to `confirming` and `confirmed`, or to `cancelling` and `cancelled`.
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS transfers (
        id INTEGER PRIMARY KEY, account_a INTEGER NOT NULL, account_b INTEGER NOT NULL, amount INTEGER NOT NULL,
        state TEXT NOT NULL DEFAULT 'new');
    CREATE INDEX IF NOT EXISTS by_state ON transfers (state);
    CREATE TABLE IF NOT EXISTS leader AS SELECT 0 AS term";

pub fn open(folder: &Path) -> anyhow::Result<Database> {
    Database::open(&folder.join("journal.db"), SCHEMA)
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub id: i64,
    pub accounts: [i64; 2],
    pub amount: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Confirm,
    Cancel,
}

impl Decision {
    /// The state of a transfer while this is carried out, and afterwards.
    fn states(self) -> (&'static str, &'static str) {
        match self {
            Self::Confirm => ("confirming", "confirmed"),
            Self::Cancel => ("cancelling", "cancelled"),
        }
    }
}

/// One leader's access to the journal. Once a later leader has taken over, a write does nothing and returns `None`.
pub struct Journal {
    pub database: Database,
    pub term: i64,
}

impl Journal {
    /// Shuts earlier leaders out, and returns what they have left undone. Nobody knows how far an undecided transfer
    /// has come, so that is cancelled.
    pub async fn take_over(&self) -> anyhow::Result<Option<Vec<(Transfer, Decision)>>> {
        self.write(|db| {
            db.execute("UPDATE transfers SET state = 'cancelling' WHERE state = 'trying'", ())?;
            let mut undone = Vec::new();
            for decision in [Decision::Confirm, Decision::Cancel] {
                let found = transfers(
                    db,
                    "SELECT * FROM transfers WHERE state = ?",
                    [decision.states().0],
                )?;
                undone.extend(found.into_iter().map(|transfer| (transfer, decision)));
            }
            Ok(undone)
        })
        .await
    }

    /// Marks the next new transfer as begun, and returns it. This comes before its first try, so that a successor knows
    /// to cancel it.
    pub async fn begin(&self) -> anyhow::Result<Option<Transfer>> {
        let begin = "UPDATE transfers SET state = 'trying'
                     WHERE id = (SELECT min(id) FROM transfers WHERE state = 'new') RETURNING *";
        Ok(self.write(move |db| transfers(db, begin, ())).await?.and_then(|mut begun| begun.pop()))
    }

    /// The commit point. No bank hears of a decision before it is here.
    pub async fn decide(
        &self,
        transfer: Transfer,
        decision: Decision,
    ) -> anyhow::Result<Option<()>> {
        self.set_state(transfer, decision.states().0).await
    }

    pub async fn finish(
        &self,
        transfer: Transfer,
        decision: Decision,
    ) -> anyhow::Result<Option<()>> {
        self.set_state(transfer, decision.states().1).await
    }

    async fn set_state(
        &self,
        transfer: Transfer,
        state: &'static str,
    ) -> anyhow::Result<Option<()>> {
        let update = "UPDATE transfers SET state = ? WHERE id = ?";
        self.write(move |db| db.execute(update, (state, transfer.id)).map(drop)).await
    }

    /// The term is a fencing token, and is checked in the transaction of the write. No pause can come between the two.
    async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Transaction) -> rusqlite::Result<T> + Send + 'static,
    ) -> anyhow::Result<Option<T>> {
        let term = self.term;
        let fenced = move |db: &Transaction| {
            let is_latest =
                db.execute("UPDATE leader SET term = ?1 WHERE term <= ?1", [term])? == 1;
            Ok(is_latest.then(|| work(db)).transpose()?)
        };
        self.database.transaction(fenced).await
    }
}

fn transfers(
    db: &Transaction,
    query: &str,
    parameters: impl Params,
) -> rusqlite::Result<Vec<Transfer>> {
    let read = |row: &rusqlite::Row| {
        let accounts = [row.get("account_a")?, row.get("account_b")?];
        Ok(Transfer { id: row.get("id")?, accounts, amount: row.get("amount")? })
    };
    db.prepare(query)?.query_map(parameters, read)?.collect()
}
