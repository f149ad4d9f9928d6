//! An application whose value for a key is the last text that was written, and some padding.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use zklb_server::{
    Address, Builder, Bytes, Denied, Failure, Handler, Key, Keyed, Keys, Request, Session,
};

/// What has happened to the keys of all servers.
#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<Entries>>);

#[derive(Default)]
struct Entries {
    lines: Vec<String>,
    opened: Vec<Key<Board>>,
    owners_at_once: usize,
    cannot_read: bool,
}

impl Journal {
    /// For servers that fail to open any state.
    pub fn unable_to_read() -> Self {
        Self(Mutex::new(Entries { cannot_read: true, ..Entries::default() }).into())
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.lock().lines.clone()
    }

    /// The most values of one key that could be used when one of them was opened.
    pub fn owners_at_once(&self) -> usize {
        self.0.lock().owners_at_once
    }
}

pub struct Board {
    name: String,
    text: Bytes,
    padding: usize,
    journal: Journal,
}

impl Board {
    pub fn opener(
        journal: &Journal,
    ) -> impl Fn(Key<Self>, Option<Bytes>) -> BoxFuture<'static, Result<Self, Failure>> + use<>
    {
        let journal = journal.clone();
        move |key, state| Self::open(key, state, journal.clone()).boxed()
    }

    async fn open(key: Key<Self>, state: Option<Bytes>, journal: Journal) -> Result<Self, Failure> {
        let name = key.name().to_owned();
        if name == "missing" {
            return Err(Denied::because("no such board").into());
        } else if state.is_some() && journal.0.lock().cannot_read {
            return Err("an unknown format".into());
        } else if name == "flaky"
            && state.is_some()
            && !journal.lines().ends_with(&["fail".into(), "fail".into()])
        {
            journal.0.lock().lines.push("fail".into());
            return Err("the store is away".into());
        }
        let earlier = journal.0.lock().opened.clone();
        let mut owners = 1;
        for other in earlier.iter().filter(|it| it.name() == name) {
            owners += usize::from(other.lock().await.is_ok());
        }
        let mut entries = journal.0.lock();
        entries.owners_at_once = entries.owners_at_once.max(owners);
        entries.lines.push(format!("open {name} {:?}", state.as_ref().map(Bytes::len)));
        entries.opened.push(key);
        drop(entries);
        Ok(Self { name, text: state.unwrap_or_default(), padding: 0, journal })
    }
}

impl Keyed for Board {
    async fn save(&mut self) -> Result<Bytes, Failure> {
        Ok([&self.text, &vec![0; self.padding][..]].concat().into())
    }

    async fn release(self) {
        self.journal.0.lock().lines.push(format!("release {}", self.name));
    }
}

async fn handle(key: Key<Board>, request: Request) -> Result<Bytes, Failure> {
    let line = String::from_utf8_lossy(request.payload()).into_owned();
    let (verb, rest) = line.split_once(' ').unwrap_or((&line, ""));
    let mut board = key.lock().await?;
    match verb {
        "write" => {
            board.text = rest.to_owned().into();
            board.broadcast(board.text.clone())?;
        }
        "grow" => board.padding = rest.parse()?,
        "flood" => (0..rest.parse()?).try_for_each(|_: u32| board.broadcast(vec![0; 64 << 10]))?,
        "hang" => {
            board.journal.0.lock().lines.push("hang".into());
            drop(board);
            std::future::pending().await
        }
        "token" => return Ok(key.token().to_string().into()),
        "export" => {
            let part = |key: Key<Board>| async move { key.lock().await.map(|_| vec![0; 64 << 10]) };
            return request.stream(stream::repeat(key.clone()).take(rest.parse()?).then(part));
        }
        _ => panic!("as asked"),
    }
    Ok(Bytes::new())
}

pub async fn admit(boards: Keys<Board>, session: Session) -> Result<impl Handler, Failure> {
    if session.key() == Some("private") && session.credentials().is_none_or(|it| it != "sesame") {
        return Err(Denied::because("log in").into());
    }
    let key = boards.join(&session).await?;
    Ok(move |request| handle(key.clone(), request))
}

pub struct Boards {
    pub address: Address,
    pub stop: CancellationToken,
    pub task: JoinHandle<()>,
}

impl Boards {
    pub async fn start(settings: Builder, journal: &Journal) -> Self {
        let server = settings.bind(0).await.unwrap();
        let boards = server.keys(Board::opener(journal)).unwrap();
        let (address, stop) = (server.local_addr().into(), CancellationToken::new());
        let serve = server.serve_with(
            move |session| admit(boards.clone(), session),
            stop.clone().cancelled_owned(),
        );
        Self { address, stop, task: tokio::spawn(serve) }
    }
}
