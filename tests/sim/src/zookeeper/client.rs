//! The model's client. It has the real one's timing: it hangs up on a server that is silent for 0.4 session timeouts.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use turmoil::net::TcpStream;
use zklb_zk::{
    Acl, Client, ConnectOptions, Connection, CreateMode, Data, Error, Event, MultiError, Operation,
    Reply, Session, Stat, Watch,
};

use super::protocol::{Channel, Connect, Connected, Message, Request, Response, Write};

pub(super) async fn connect(options: ConnectOptions) -> Result<Client, Error> {
    assert!(options.credentials.is_none(), "the model signs nobody in");
    let server = (options.node.host().ip().unwrap(), options.node.port());
    let limit = options.silence_limit.unwrap_or(options.session_timeout * 2 / 5);
    let connect =
        Connect { session: options.resume.map(|it| it.id), timeout: options.session_timeout };
    let handshake = async {
        let mut channel = Channel(TcpStream::connect(server).await.ok()?);
        channel.send(connect).await?;
        Some((channel.recv::<Connected>().await?, channel))
    };
    let (session, channel) =
        timeout(limit, handshake).await.ok().flatten().ok_or(Error::Unreachable)?;
    let (id, timeout) = session.ok_or(Error::SessionExpired)?;

    let (calls, called) = mpsc::unbounded_channel();
    let lost = CancellationToken::new();
    let guard = lost.clone().drop_guard();
    spawn_local(exchange(channel, called, limit.min(timeout * 2 / 5)).map(|_| drop(guard)));
    Ok(Client::new(Model { calls, lost, session: Session { id, timeout, password: Arc::new(()) } }))
}

/// Where the response to a request goes, and the event of any watch that the request sets.
type Answer = (oneshot::Sender<Response>, oneshot::Sender<Event>);

/// Runs until the connection breaks, or until the client has been dropped and its session is closed.
async fn exchange(
    mut channel: Channel,
    mut calls: mpsc::UnboundedReceiver<(Request, Answer)>,
    silence_limit: Duration,
) -> Option<()> {
    let unheard = || (oneshot::channel().0, oneshot::channel().0);
    let mut unanswered = VecDeque::<Answer>::new();
    let mut watches = Vec::new();
    let mut received_at = Instant::now();
    let mut sent_at = Instant::now();
    let mut is_closing = false;
    while !is_closing || !unanswered.is_empty() {
        let (request, answer) = tokio::select! {
            biased;
            message = channel.recv::<Message>() => {
                received_at = Instant::now();
                match message? {
                    Message::Response { response, watch } => {
                        let (reply, event) = unanswered.pop_front().unwrap();
                        watches.extend(watch.map(|watch| (watch, event)));
                        let _ = reply.send(response);
                    }
                    Message::Event(event, path) => {
                        let fired = watches.extract_if(.., |(watch, _)| watch.fires_on(event, &path));
                        fired.for_each(|(_, watcher)| _ = watcher.send(event));
                    }
                }
                continue;
            }
            () = sleep_until(received_at + silence_limit) => return None,
            call = calls.recv(), if !is_closing => call.unwrap_or_else(|| (Request::Close, unheard())),
            () = sleep_until(sent_at + silence_limit / 2), if !is_closing => (Request::Ping, unheard()),
        };
        sent_at = Instant::now();
        is_closing = matches!(request, Request::Close);
        unanswered.push_back(answer);
        channel.send(request).await?;
    }
    Some(())
}

struct Model {
    calls: mpsc::UnboundedSender<(Request, Answer)>,
    session: Session,
    lost: CancellationToken,
}

/// Sends `$request`, and makes a [`Reply`] of its response, which is of the kind `$kind`, and of its watch.
macro_rules! ask {
    ($model:ident, $request:expr, |$kind:ident($value:pat), $watch:pat_param| $outcome:expr) => {{
        let (reply, response) = oneshot::channel();
        let (watcher, event) = oneshot::channel();
        let _ = $model.calls.send(($request, (reply, watcher)));
        async move {
            let Response::$kind($value) = response.await.map_err(|_| Error::ConnectionLoss)? else {
                unreachable!("a response of another kind")
            };
            let $watch = Watch::new(event.map(Result::ok));
            $outcome
        }
        .boxed()
    }};
}

impl Model {
    fn write(&self, write: Write) -> Reply<'_, (Stat, i64)> {
        ask!(self, Request::Write(vec![write]), |Written(made), _| made.map_err(Error::from))
    }
}

impl Connection for Model {
    fn session(&self) -> &Session {
        &self.session
    }

    fn lost(&self) -> &CancellationToken {
        &self.lost
    }

    fn create<'a>(
        &'a self,
        path: &'a str,
        data: &[u8],
        mode: CreateMode,
    ) -> Reply<'a, (Stat, i64)> {
        self.write(Write::Create { path: path.into(), data: data.into(), mode })
    }

    fn set_data(&self, path: &str, data: &[u8], version: Option<i32>) -> Reply<'_, Stat> {
        self.write(Write::Set { path: path.into(), data: data.into(), version })
            .map_ok(|(stat, _)| stat)
            .boxed()
    }

    fn delete(&self, path: &str, version: Option<i32>) -> Reply<'_, ()> {
        self.write(Write::Delete { path: path.into(), version }).map_ok(drop).boxed()
    }

    fn multi(&self, operations: &[Operation<'_>]) -> Reply<'_, (), MultiError> {
        let writes = operations.iter().map(|operation| match *operation {
            Operation::Create(path, data, mode) => {
                Write::Create { path: path.into(), data: data.into(), mode }
            }
            Operation::SetData(path, data) => {
                Write::Set { path: path.into(), data: data.into(), version: None }
            }
            Operation::Delete(path) => Write::Delete { path: path.into(), version: None },
            Operation::Check(path) => Write::Check { path: path.into() },
        });
        ask!(self, Request::Write(writes.collect()), |Written(made), _| made.map(drop))
    }

    fn check_stat(&self, path: &str) -> Reply<'_, Option<Stat>> {
        ask!(self, Request::Stat { path: path.into(), watch: false }, |Stat(stat), _| Ok(stat))
    }

    fn check_and_watch_stat(&self, path: &str) -> Reply<'_, (Option<Stat>, Watch)> {
        let request = Request::Stat { path: path.into(), watch: true };
        ask!(self, request, |Stat(stat), watch| Ok((stat, watch)))
    }

    fn get_data(&self, path: &str) -> Reply<'_, Data> {
        ask!(self, Request::Data { path: path.into(), watch: false }, |Data(found), _| found)
    }

    fn get_and_watch_data(&self, path: &str) -> Reply<'_, (Vec<u8>, Stat, Watch)> {
        let request = Request::Data { path: path.into(), watch: true };
        ask!(self, request, |Data(found), watch| found.map(|(data, stat)| (data, stat, watch)))
    }

    fn get_many(&self, paths: &[String]) -> Reply<'_, Vec<Result<Data, Error>>> {
        ask!(self, Request::ManyData(paths.into()), |ManyData(results), _| Ok(results))
    }

    fn list_children(&self, path: &str) -> Reply<'_, Vec<String>> {
        let request = Request::Children { path: path.into(), watch: false };
        ask!(self, request, |Children(found), _| found)
    }

    fn list_and_watch_children(&self, path: &str) -> Reply<'_, (Vec<String>, Watch)> {
        let request = Request::Children { path: path.into(), watch: true };
        ask!(self, request, |Children(found), watch| found.map(|names| (names, watch)))
    }

    fn list_ephemerals(&self) -> Reply<'_, Vec<String>> {
        ask!(self, Request::Ephemerals, |Children(found), _| found)
    }

    fn get_acl(&self, _: &str) -> Reply<'_, Vec<Acl>> {
        unimplemented!("the model has no ACLs")
    }

    fn set_acl(&self, _: &str, _: &[Acl]) -> Reply<'_, ()> {
        unimplemented!("the model has no ACLs")
    }

    /// A single server never lags, so this is only a round trip.
    fn sync(&self) -> Reply<'_, ()> {
        ask!(self, Request::Ping, |Done(()), _| Ok(()))
    }
}
