//! Sessions, their connections and their watches.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};
use turmoil::net::TcpListener;

use super::protocol::{Channel, Connect, Connected, Message, Request, Response, Watch, Write};
use super::tree::Tree;

/// Sessions expire at multiples of this.
const TICK: Duration = Duration::from_millis(200);

/// The model of a ZooKeeper server. Its znodes and sessions outlast each [`run`](Self::run), as they outlast a real
/// restart.
#[derive(Clone, Default)]
pub struct Server(Rc<RefCell<State>>);

/// The figures that a real server's `mntr` command would give.
#[derive(Clone, Copy, Debug)]
pub struct Statistics {
    pub znodes: usize,
    pub ephemerals: usize,
    pub watches: usize,
    /// The znodes whose data or children have been read.
    pub reads: usize,
    /// The connections that have asked for a session.
    pub connects: usize,
}

#[derive(Default)]
struct State {
    tree: Tree,
    sessions: BTreeMap<i64, Session>,
    last_session: i64,
    max_timeout: Option<Duration>,
    reads: usize,
}

#[derive(Clone)]
struct Session {
    timeout: Duration,
    heard: Instant,
    /// Dropping it closes the connection.
    connection: mpsc::UnboundedSender<Message>,
    watches: BTreeSet<Watch>,
}

impl Server {
    pub const PORT: u16 = 2181;

    /// Serves until the `LocalSet` that it runs in is dropped.
    pub async fn run(self) {
        // A server that starts gives every session its whole timeout again.
        self.0
            .borrow_mut()
            .sessions
            .values_mut()
            .for_each(|session| session.heard = Instant::now());
        spawn_local(self.clone().expire_sessions());
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, Self::PORT)).await.unwrap();
        while let Ok((stream, _)) = listener.accept().await {
            spawn_local(self.clone().serve(Channel(stream)));
        }
    }

    /// Sets `maxSessionTimeout` for the sessions that connect from now on.
    pub fn set_max_timeout(&self, timeout: Duration) {
        self.0.borrow_mut().max_timeout = Some(timeout);
    }

    /// Copies the znodes and the sessions. Returns a function that restores the copy, to be called while the server is
    /// down.
    pub fn back_up(&self) -> impl FnOnce() + use<> {
        let disk = self.0.clone();
        let state = self.0.borrow();
        let tree = state.tree.clone();
        let mut sessions = state.sessions.clone();
        sessions.values_mut().for_each(|it| it.connection = mpsc::unbounded_channel().0);
        move || {
            let mut state = disk.borrow_mut();
            state.tree = tree;
            state.sessions = sessions;
        }
    }

    /// The data of the children of `path`, read from outside the network.
    pub fn peek_children(&self, path: &str) -> Vec<Vec<u8>> {
        let tree = &self.0.borrow().tree;
        let names = tree.children(path).unwrap_or_default();
        names.iter().map(|name| tree.nodes[&format!("{path}/{name}")].data.clone()).collect()
    }

    pub fn statistics(&self) -> Statistics {
        let State { tree, sessions, reads, last_session, .. } = &*self.0.borrow();
        Statistics {
            znodes: tree.nodes.len(),
            ephemerals: tree.nodes.values().filter(|node| node.stat.ephemeral_owner != 0).count(),
            watches: sessions.values().map(|session| session.watches.len()).sum(),
            reads: *reads,
            connects: *last_session as usize,
        }
    }

    async fn expire_sessions(self) {
        loop {
            sleep(TICK).await;
            let mut state = self.0.borrow_mut();
            let silent = state.sessions.iter().filter(|(_, it)| it.heard.elapsed() > it.timeout);
            Vec::from_iter(silent.map(|(id, _)| *id)).into_iter().for_each(|id| state.end(id));
        }
    }

    async fn serve(self, mut channel: Channel) -> Option<()> {
        let (connection, mut outgoing) = mpsc::unbounded_channel();
        let connect = channel.recv().await?;
        let session = self.0.borrow_mut().connect(connect, connection);
        channel.send(session).await?;
        let (session, _) = session?;
        loop {
            tokio::select! {
                biased;
                message = outgoing.recv() => channel.send(message?).await?,
                request = channel.recv() => self.0.borrow_mut().handle(session, request?),
            }
        }
    }
}

impl State {
    fn connect(
        &mut self,
        Connect { session, timeout }: Connect,
        connection: mpsc::UnboundedSender<Message>,
    ) -> Connected {
        if session.is_some_and(|id| !self.sessions.contains_key(&id)) {
            return None;
        }
        let timeout = timeout.min(self.max_timeout.unwrap_or(timeout));
        self.last_session += 1;
        let id = session.unwrap_or(self.last_session);
        let watches = BTreeSet::new();
        self.sessions.insert(id, Session { timeout, heard: Instant::now(), connection, watches });
        Some((id, timeout))
    }

    fn handle(&mut self, id: i64, request: Request) {
        let connection = self.sessions[&id].connection.clone();
        let read =
            |tree: &Tree, path: &str| tree.get(path).map(|node| (node.data.clone(), node.stat));
        let (response, watch) = match request {
            Request::Write(operations) => (self.write(operations, id), None),
            Request::Stat { path, watch } => {
                let stat = self.tree.get(&path).ok().map(|node| node.stat);
                let kind = if stat.is_some() { Watch::Data } else { Watch::Creation };
                (Response::Stat(stat), watch.then(|| kind(path)))
            }
            Request::Data { path, watch } => {
                self.reads += 1;
                let found = read(&self.tree, &path);
                let watch = (watch && found.is_ok()).then_some(Watch::Data(path));
                (Response::Data(found), watch)
            }
            Request::Children { path, watch } => {
                self.reads += 1;
                let found = self.tree.children(&path);
                let watch = (watch && found.is_ok()).then_some(Watch::Children(path));
                (Response::Children(found), watch)
            }
            Request::ManyData(paths) => {
                self.reads += paths.len();
                (
                    Response::ManyData(paths.iter().map(|path| read(&self.tree, path)).collect()),
                    None,
                )
            }
            Request::Ephemerals => (Response::Children(Ok(self.tree.owned_by(id).collect())), None),
            Request::Ping => (Response::Done(()), None),
            Request::Close => {
                self.end(id);
                (Response::Done(()), None)
            }
        };
        if let Some(session) = self.sessions.get_mut(&id) {
            session.heard = Instant::now();
            session.watches.extend(watch.clone());
        }
        let _ = connection.send(Message::Response { response, watch });
    }

    fn end(&mut self, id: i64) {
        self.sessions.remove(&id);
        let deletions = self.tree.owned_by(id).map(|path| Write::Delete { path, version: None });
        self.write(deletions.collect(), id);
    }

    fn write(&mut self, operations: Vec<Write>, session: i64) -> Response {
        Response::Written(self.tree.transact(operations, session).map(|(made, events)| {
            for (event, path) in events {
                for Session { connection, watches, .. } in self.sessions.values_mut() {
                    if watches.extract_if(.., |watch| watch.fires_on(event, &path)).count() > 0 {
                        let _ = connection.send(Message::Event(event, path.clone()));
                    }
                }
            }
            made
        }))
    }
}
