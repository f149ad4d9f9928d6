//! The client's API. As with the real one, a request is sent when it is called, and not when it is awaited.

use std::future::pending;
use std::net::Ipv4Addr;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;

use crate::access::{Acl, SaslOptions};
use crate::connection::{Call, Connection};
use crate::protocol::{Operation, Request, Response};
use crate::types::*;

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct Client {
    calls: mpsc::UnboundedSender<Call>,
    state: watch::Receiver<SessionState>,
    session: SessionId,
    session_timeout: Duration,
}

/// Makes a future of the response of the kind `$kind` to `$request`, and of the watcher that goes with it.
macro_rules! ask {
    ($client:expr, $kind:ident, $request:expr, |$value:pat_param, $watcher:pat_param| $outcome:expr) => {{
        let asked = $client.ask($request);
        async move {
            let (Response::$kind($value), $watcher) = asked.await? else {
                unreachable!("a response of another kind")
            };
            $outcome
        }
    }};
}

impl Client {
    pub fn connector() -> Connector {
        Connector {
            session: None,
            session_timeout: Duration::from_secs(6),
            silence_limit: None,
            signs_in: false,
        }
    }

    pub fn session_id(&self) -> SessionId {
        self.session
    }

    pub fn session_timeout(&self) -> Duration {
        self.session_timeout
    }

    pub fn into_session(self) -> SessionInfo {
        SessionInfo(self.session)
    }

    pub fn state_watcher(&self) -> StateWatcher {
        let mut state = self.state.clone();
        state.mark_unchanged();
        StateWatcher(state)
    }

    pub fn create(
        &self,
        path: &str,
        data: &[u8],
        options: &CreateOptions<'_>,
    ) -> impl Future<Output = Result<(Stat, CreateSequence)>> + use<> {
        self.write(Operation::Create { path: path.into(), data: data.into(), mode: options.mode })
    }

    pub async fn mkdir(&self, path: &str, options: &CreateOptions<'_>) -> Result<()> {
        for end in path.match_indices('/').skip(1).map(|(end, _)| end).chain([path.len()]) {
            match self.create(&path[..end], &[], options).await {
                Ok(_) | Err(Error::NodeExists) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn set_data(
        &self,
        path: &str,
        data: &[u8],
        version: Option<i32>,
    ) -> impl Future<Output = Result<Stat>> + use<> {
        let written = self.write(Operation::Set { path: path.into(), data: data.into(), version });
        async { Ok(written.await?.0) }
    }

    pub fn delete(
        &self,
        path: &str,
        version: Option<i32>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let written = self.write(Operation::Delete { path: path.into(), version });
        async { written.await.map(drop) }
    }

    pub fn check_stat(&self, path: &str) -> impl Future<Output = Result<Option<Stat>>> + use<> {
        ask!(self, Stat, Request::Stat { path: path.into(), watch: false }, |stat, _| Ok(stat))
    }

    pub fn check_and_watch_stat(
        &self,
        path: &str,
    ) -> impl Future<Output = Result<(Option<Stat>, OneshotWatcher)>> + use<> {
        ask!(self, Stat, Request::Stat { path: path.into(), watch: true }, |stat, watcher| Ok((
            stat, watcher
        )))
    }

    pub fn get_data(&self, path: &str) -> impl Future<Output = Result<(Vec<u8>, Stat)>> + use<> {
        ask!(self, Data, Request::Data { path: path.into(), watch: false }, |found, _| found)
    }

    pub fn get_and_watch_data(
        &self,
        path: &str,
    ) -> impl Future<Output = Result<(Vec<u8>, Stat, OneshotWatcher)>> + use<> {
        let request = Request::Data { path: path.into(), watch: true };
        ask!(self, Data, request, |found, watcher| found.map(|(data, stat)| (data, stat, watcher)))
    }

    pub fn list_children(&self, path: &str) -> impl Future<Output = Result<Vec<String>>> + use<> {
        ask!(self, Children, Request::Children { path: path.into(), watch: false }, |found, _| {
            found
        })
    }

    pub fn list_and_watch_children(
        &self,
        path: &str,
    ) -> impl Future<Output = Result<(Vec<String>, OneshotWatcher)>> + use<> {
        let request = Request::Children { path: path.into(), watch: true };
        ask!(self, Children, request, |found, watcher| found.map(|names| (names, watcher)))
    }

    /// Only for the root.
    pub async fn list_ephemerals(&self, path: &str) -> Result<Vec<String>> {
        assert_eq!(path, "/");
        ask!(self, Children, Request::Ephemerals, |found, _| found).await
    }

    /// A lone server never lags.
    pub async fn sync(&self, _path: &str) -> Result<()> {
        self.ask(Request::Ping).await.map(drop)
    }

    pub async fn get_acl(&self, _path: &str) -> Result<(Vec<Acl>, Stat)> {
        Err(Error::Unimplemented)
    }

    pub async fn set_acl(&self, _path: &str, _acl: &[Acl], _version: Option<i32>) -> Result<Stat> {
        Err(Error::Unimplemented)
    }

    pub fn new_multi_reader(&self) -> MultiReader<'_> {
        MultiReader(self, Vec::new())
    }

    pub fn new_multi_writer(&self) -> MultiWriter<'_> {
        MultiWriter(self, Vec::new())
    }

    fn write(
        &self,
        operation: Operation,
    ) -> impl Future<Output = Result<(Stat, CreateSequence)>> + use<> {
        ask!(self, Written, Request::Write(vec![operation]), |made, _| made
            .map_err(|(_, error)| error))
    }

    fn ask(
        &self,
        request: Request,
    ) -> impl Future<Output = Result<(Response, OneshotWatcher)>> + use<> {
        let (answer, answered) = oneshot::channel();
        let (watcher, event) = oneshot::channel();
        let _ = self.calls.send(Call { request, answer, watcher: Some(watcher) });
        let state = self.state.clone();
        async move {
            let ended = |_| {
                if *state.borrow() == SessionState::Expired {
                    Error::SessionExpired
                } else {
                    Error::ClientClosed
                }
            };
            Ok((answered.await.map_err(ended)??, OneshotWatcher(event)))
        }
    }
}

pub struct MultiReader<'a>(&'a Client, Vec<String>);

impl MultiReader<'_> {
    pub fn add_get_data(&mut self, path: &str) -> Result<()> {
        self.1.push(path.into());
        Ok(())
    }

    pub fn commit(&mut self) -> impl Future<Output = Result<Vec<MultiReadResult>>> + use<> {
        ask!(self.0, ManyData, Request::ManyData(std::mem::take(&mut self.1)), |results, _| Ok(
            results
        ))
    }
}

pub struct MultiWriter<'a>(&'a Client, Vec<Operation>);

impl MultiWriter<'_> {
    pub fn add_create(
        &mut self,
        path: &str,
        data: &[u8],
        options: &CreateOptions<'_>,
    ) -> Result<()> {
        self.add(Operation::Create { path: path.into(), data: data.into(), mode: options.mode })
    }

    pub fn add_set_data(&mut self, path: &str, data: &[u8], version: Option<i32>) -> Result<()> {
        self.add(Operation::Set { path: path.into(), data: data.into(), version })
    }

    pub fn add_delete(&mut self, path: &str, version: Option<i32>) -> Result<()> {
        self.add(Operation::Delete { path: path.into(), version })
    }

    /// A version of -1 is any.
    pub fn add_check_version(&mut self, path: &str, version: i32) -> Result<()> {
        self.add(Operation::Check {
            path: path.into(),
            version: (version != -1).then_some(version),
        })
    }

    pub fn commit(&mut self) -> impl Future<Output = Result<(), MultiWriteError>> + use<> {
        let written =
            ask!(self.0, Written, Request::Write(std::mem::take(&mut self.1)), |made, _| Ok(made));
        async {
            let made = written.await.map_err(|source| MultiWriteError::RequestFailed { source })?;
            made.map(drop)
                .map_err(|(index, source)| MultiWriteError::OperationFailed { index, source })
        }
    }

    fn add(&mut self, operation: Operation) -> Result<()> {
        self.1.push(operation);
        Ok(())
    }
}

#[derive(Debug)]
pub struct OneshotWatcher(oneshot::Receiver<EventType>);

impl OneshotWatcher {
    pub async fn changed(self) -> WatchedEvent {
        WatchedEvent { event_type: self.0.await.unwrap_or(EventType::Session) }
    }
}

pub struct StateWatcher(watch::Receiver<SessionState>);

impl StateWatcher {
    pub fn peek_state(&self) -> SessionState {
        *self.0.borrow()
    }

    pub fn state(&mut self) -> SessionState {
        *self.0.borrow_and_update()
    }

    /// After the last state it waits for ever.
    pub async fn changed(&mut self) -> SessionState {
        if self.0.changed().await.is_err() {
            return pending().await;
        }
        self.state()
    }
}

pub struct Connector {
    session: Option<SessionInfo>,
    session_timeout: Duration,
    silence_limit: Option<Duration>,
    signs_in: bool,
}

impl Connector {
    pub fn with_session_timeout(self, session_timeout: Duration) -> Self {
        Self { session_timeout, ..self }
    }

    pub fn with_connection_timeout(self, limit: Duration) -> Self {
        Self { silence_limit: Some(limit), ..self }
    }

    pub fn with_session(self, session: SessionInfo) -> Self {
        Self { session: Some(session), ..self }
    }

    /// The model knows no other way.
    pub fn with_fail_eagerly(self) -> Self {
        self
    }

    pub fn with_auth(self, _scheme: &str, _auth: &[u8]) -> Self {
        Self { signs_in: true, ..self }
    }

    pub fn with_sasl(self, _: SaslOptions) -> Self {
        Self { signs_in: true, ..self }
    }

    /// `address` is `HOST:PORT`, where the host is an IPv4 address, either dotted or as one number.
    pub async fn connect(self, address: &str) -> Result<Client> {
        if self.signs_in {
            return Err(Error::Unimplemented);
        }
        let (host, port) = address.split_once(':').unwrap();
        let ip = host.parse().unwrap_or_else(|_| Ipv4Addr::from_bits(host.parse().unwrap()));
        let mut connection = Connection {
            server: (ip, port.parse().unwrap()).into(),
            session: self.session.map(|SessionInfo(id)| id.0),
            session_timeout: self.session_timeout,
            silence_limit: self.silence_limit.unwrap_or(self.session_timeout * 2 / 5),
            heard: Instant::now(),
            zxid: 0,
            watchers: Vec::new(),
        };
        let channel = connection.connect().await?;
        let (calls, called) = mpsc::unbounded_channel();
        let (publish, state) = watch::channel(SessionState::SyncConnected);
        let session = SessionId(connection.session.unwrap());
        let session_timeout = connection.session_timeout;
        spawns::spawn(connection.run(channel, called, publish));
        Ok(Client { calls, state, session, session_timeout })
    }
}
