//! A server of rooms.

use std::collections::BTreeMap;

use futures_util::{Stream, stream};
use serde::{Deserialize, Serialize};
use zklb_server::{
    Bytes, Failure, Key, Keyed, Request, Router, Server, Service, Session, json, stop_signal,
};

use crate::log::Log;
use crate::protocol::{Edit, Entry, History};

/// The document keeps its last so many bytes.
const DOCUMENT_SIZE: usize = 40 * 1024;

#[derive(Deserialize, Serialize)]
struct Room {
    seq: i64,
    document: String,
    /// The `number` and the `seq` of each author's last edit.
    last_edits: BTreeMap<String, (i64, i64)>,
}

impl Room {
    /// A room that has moved brings its state. Any other is read from the log.
    async fn open(key: Key<Self>, state: Option<Bytes>, log: Log) -> Result<Self, Failure> {
        log.fence(key.name(), key.token()).await?;
        if let Some(state) = state {
            return Ok(serde_json::from_slice(&state)?);
        }
        let mut room =
            Self { seq: 0, document: " ".repeat(DOCUMENT_SIZE), last_edits: BTreeMap::new() };
        log.read(key.name(), 0).await?.into_iter().for_each(|(_, edit)| room.apply(edit));
        Ok(room)
    }

    fn apply(&mut self, Edit { author, number, text }: Edit) {
        self.seq += 1;
        self.last_edits.insert(author, (number, self.seq));
        self.document.extend([&text, "\n"]);
        self.document
            .drain(..self.document.floor_char_boundary(self.document.len() - DOCUMENT_SIZE));
    }
}

impl Keyed for Room {
    async fn save(&mut self) -> Result<Bytes, Failure> {
        Ok(json(self)?)
    }
}

async fn edit((key, log): (Key<Room>, Log), edit: Edit, _: Request) -> Result<i64, Failure> {
    let mut room = key.lock().await?;
    if let Some(&(_, seq)) =
        room.last_edits.get(&edit.author).filter(|(last, _)| *last == edit.number)
    {
        return Ok(seq);
    }
    let entry = Entry {
        room: key.name().into(),
        seq: room.seq + 1,
        token: key.token(),
        text: edit.text.clone(),
    };
    log.append(entry.clone(), edit.clone())
        .await
        .inspect_err(|error| eprintln!("{}: {error}", key.name()))?;
    room.apply(edit);
    room.broadcast(json(&entry)?)?;
    Ok(entry.seq)
}

async fn history(
    (key, log): (Key<Room>, Log),
    History { after }: History,
    _: Request,
) -> anyhow::Result<impl Stream<Item = anyhow::Result<Entry>>> {
    Ok(stream::iter(log.read(key.name(), after).await?.into_iter().map(|(entry, _)| Ok(entry))))
}

pub async fn serve(service: Service, log: Log) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    let server = Server::builder().register(service).bind(0).await?;
    println!("{}", server.local_addr().port());

    let store = log.clone();
    let rooms = server.keys(move |key, state| Room::open(key, state, store.clone()))?;
    let router = Router::new().route(edit).route_stream(history);
    let new_handler = move |session: Session| {
        let (room, router, log) = (rooms.join(&session), router.clone(), log.clone());
        async move { Ok(router.with((room.await?, log))) }
    };
    server.serve_with(new_handler, stop).await;
    Ok(())
}
