//! SQLite for async code, shared by the examples that keep data.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use rusqlite::{Connection, Transaction, TransactionBehavior};
use tokio::task::spawn_blocking;

#[derive(Clone)]
pub struct Database(pub Arc<Mutex<Connection>>);

impl Database {
    /// Opens the file, and runs `schema` on it.
    pub fn open(path: &Path, schema: &str) -> anyhow::Result<Self> {
        let open = || {
            let connection = Connection::open(path)?;
            // With less than FULL, a power cut could undo a commit that others have been told of. macOS
            // needs `fullfsync` for that too.
            connection.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON",
            )?;
            connection.execute_batch(schema).map(|()| connection)
        };
        let connection = open().with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self(Arc::new(Mutex::new(connection))))
    }

    /// Runs `work` in one transaction, which is committed unless it fails.
    pub async fn transaction<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Transaction) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let connection = self.0.clone();
        let run = move || {
            let mut connection = connection.lock();
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let outcome = work(&transaction)?;
            transaction.commit()?;
            Ok(outcome)
        };
        spawn_blocking(run).await?
    }
}
