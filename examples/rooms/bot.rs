//! A client that edits a room and follows everybody's edits.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use zklb_client::{CallError, Event, Events, Session};

use crate::protocol::{Edit, Entry, History};

const PAUSE: Duration = Duration::from_millis(400);

pub struct Bot {
    pub name: String,
    pub room: String,
    pub session: Session,
    pub path: PathBuf,
    /// The `seq` and the text of each of its edits that has been acknowledged.
    pub acknowledged: RefCell<Vec<(i64, String)>>,
    /// The `seq` of the last entry that it has seen.
    pub seen: Cell<i64>,
    pub counts: Counts,
}

#[derive(Default)]
pub struct Counts {
    pub moves: Cell<u32>,
    pub catch_ups: Cell<u32>,
    pub failed_calls: Cell<u32>,
}

impl Bot {
    /// Makes one edit after another. One that fails is sent again under its number, so it is applied once.
    pub async fn edit(&self, stop: &CancellationToken) {
        let author = &self.name;
        let mut number = fastrand::i64(0..1 << 40);
        while !stop.is_cancelled() {
            let edit =
                Edit { author: author.clone(), number, text: format!("line {number} by {author}") };
            match self.session.invoke(&edit).await {
                Ok(seq) => {
                    self.acknowledged.borrow_mut().push((seq, edit.text));
                    number += 1;
                }
                Err(_) => self.counts.failed_calls.update(|count| count + 1),
            }
            sleep(PAUSE.mul_f64(2.0 * fastrand::f64())).await;
        }
    }

    /// Writes down every entry of the room.
    pub async fn follow(&self, mut events: Events) -> anyhow::Result<()> {
        let file = &File::create(&self.path)?;
        // The pushes that come during a catch-up may be in its history too.
        let mut caught_up_to = 0;
        while let Some(event) = events.recv_typed::<Entry>().await {
            match event? {
                Event::Push(entry) if entry.seq > caught_up_to => self.write(file, &entry)?,
                Event::Moved { .. } => self.counts.moves.update(|count| count + 1),
                Event::CatchUp => {
                    self.counts.catch_ups.update(|count| count + 1);
                    while let Err(error) = self.catch_up(file).await {
                        error.downcast::<CallError>()?;
                        sleep(PAUSE).await;
                    }
                    caught_up_to = self.seen.get();
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn catch_up(&self, file: &File) -> anyhow::Result<()> {
        let mut history = self.session.invoke_stream(&History { after: self.seen.get() }).await?;
        while let Some(entry) = history.recv().await? {
            self.write(file, &entry)?;
        }
        Ok(())
    }

    fn write(&self, mut file: &File, entry: &Entry) -> anyhow::Result<()> {
        self.seen.set(entry.seq);
        Ok(file.write_all((serde_json::to_string(entry)? + "\n").as_bytes())?)
    }
}
