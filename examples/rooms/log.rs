//! The rooms' log, which takes writes only from the latest owner of each.

use std::path::Path;

use anyhow::ensure;

use crate::database::Database;
use crate::protocol::{Edit, Entry};

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS owners (room TEXT PRIMARY KEY, token INTEGER);
    CREATE TABLE IF NOT EXISTS edits (
        room TEXT, seq INTEGER, token INTEGER, author TEXT, number INTEGER, text TEXT, PRIMARY KEY (room, seq));";

#[derive(Clone)]
pub struct Log(pub Database);

impl Log {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        Database::open(&folder.join("rooms.db"), SCHEMA).map(Self)
    }

    /// Shuts every earlier owner of the room out.
    pub async fn fence(&self, room: &str, token: u64) -> anyhow::Result<()> {
        const FENCE: &str =
            "INSERT INTO owners VALUES (?1, ?2) ON CONFLICT DO UPDATE SET token = max(token, ?2)";
        let owner = (room.to_owned(), token.cast_signed());
        self.0.transaction(move |db| Ok(db.execute(FENCE, owner).map(drop)?)).await
    }

    pub async fn append(
        &self,
        Entry { room, seq, token, .. }: Entry,
        edit: Edit,
    ) -> anyhow::Result<()> {
        const APPEND: &str = "INSERT INTO edits SELECT ?1, ?2, ?3, ?4, ?5, ?6 FROM owners WHERE room = ?1 AND token = ?3";
        let row = (room, seq, token.cast_signed(), edit.author, edit.number, edit.text);
        let written = self.0.transaction(move |db| Ok(db.execute(APPEND, row)?)).await?;
        ensure!(
            written == 1,
            "the log has refused the token {token}, since the room has a later owner"
        );
        Ok(())
    }

    pub async fn read(&self, room: &str, after: i64) -> anyhow::Result<Vec<(Entry, Edit)>> {
        const READ: &str = "SELECT room, seq, token, author, number, text FROM edits WHERE room = ? AND seq > ? ORDER BY seq";
        let from = (room.to_owned(), after);
        let parse = |row: &rusqlite::Row<'_>| {
            let (room, seq, token, author, number, text): (_, _, i64, _, _, String) =
                row.try_into()?;
            Ok((
                Entry { room, seq, token: token.cast_unsigned(), text: text.clone() },
                Edit { author, number, text },
            ))
        };
        self.0
            .transaction(move |db| {
                Ok(db.prepare(READ)?.query_map(from, parse)?.collect::<Result<_, _>>()?)
            })
            .await
    }
}
