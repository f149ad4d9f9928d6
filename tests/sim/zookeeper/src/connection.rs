//! The task behind a client, with the timing of the real one. With a session timeout of T, it hangs up on a
//! server that is silent for 0.4 T, and gives its session up after 1.4 T.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use turmoil::net::TcpStream;

use crate::protocol::{Channel, Connect, Connected, Message, Request, Response, Watch};
use crate::types::{Error, EventType, SessionState};

/// It doubles with each try, and has no cap.
const FIRST_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Call {
    pub(crate) request: Request,
    pub(crate) answer: oneshot::Sender<Result<Response, Error>>,
    /// Dropped without an event if the client ends first.
    pub(crate) watcher: Option<oneshot::Sender<EventType>>,
}

pub(crate) struct Connection {
    pub(crate) server: SocketAddr,
    pub(crate) session: Option<i64>,
    pub(crate) session_timeout: Duration,
    pub(crate) silence_limit: Duration,
    pub(crate) heard: Instant,
    pub(crate) zxid: i64,
    pub(crate) watchers: Vec<(Watch, oneshot::Sender<EventType>)>,
}

impl Connection {
    /// One try to open or resume the session.
    pub(crate) async fn connect(&mut self) -> Result<Channel, Error> {
        self.watchers.retain(|(_, watcher)| !watcher.is_closed());
        let watches = (self.watchers.iter().map(|(watch, _)| watch.clone()).collect(), self.zxid);
        let connect = Connect { session: self.session, timeout: self.session_timeout, watches };
        let exchange = async {
            let mut channel = Channel::new(TcpStream::connect(self.server).await.ok()?);
            channel.send(&connect).await?;
            Some((channel.recv::<Connected>().await?, channel))
        };
        let (session, channel) =
            timeout(self.silence_limit, exchange).await.ok().flatten().ok_or(Error::NoHosts)?;
        let (session, granted) = session.ok_or(Error::SessionExpired)?;
        self.session = Some(session);
        self.session_timeout = granted;
        self.heard = Instant::now();
        self.silence_limit = self.silence_limit.min(granted * 2 / 5);
        Ok(channel)
    }

    /// Runs until the session expires or the last client is dropped.
    pub(crate) async fn run(
        mut self,
        mut channel: Channel,
        mut calls: mpsc::UnboundedReceiver<Call>,
        state: watch::Sender<SessionState>,
    ) {
        let end = loop {
            if self.exchange(channel, &mut calls).await.is_some() {
                break SessionState::Closed;
            }
            state.send_replace(SessionState::Disconnected);
            match timeout_at(self.heard + self.session_timeout * 7 / 5, self.reconnect()).await {
                Ok(Some(next)) => channel = next,
                Ok(None) | Err(_) => break SessionState::Expired,
            }
            state.send_replace(SessionState::SyncConnected);
        };
        state.send_replace(end);
    }

    /// `None` if the server says that the session has expired.
    async fn reconnect(&mut self) -> Option<Channel> {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.connect().await {
                Err(Error::NoHosts) => sleep(pause).await,
                outcome => return outcome.ok(),
            }
            pause *= 2;
        }
    }

    /// `Some` once it has closed the session, and `None` if the connection breaks first.
    async fn exchange(
        &mut self,
        mut channel: Channel,
        calls: &mut mpsc::UnboundedReceiver<Call>,
    ) -> Option<()> {
        let mut awaited = Awaited::default();
        let mut spoke = Instant::now();
        let mut is_closing = false;
        while !is_closing || !awaited.0.is_empty() {
            let call = tokio::select! {
                biased;
                message = channel.recv() => {
                    self.receive(message?, &mut awaited);
                    continue;
                }
                () = sleep_until(self.heard + self.silence_limit) => return is_closing.then_some(()),
                call = calls.recv(), if !is_closing => call.unwrap_or_else(|| own(Request::Close)),
                () = sleep_until(spoke + self.silence_limit / 2), if !is_closing => own(Request::Ping),
            };
            spoke = Instant::now();
            is_closing = matches!(call.request, Request::Close);
            channel.send(&awaited.0.push_back_mut(call).request).await?;
        }
        Some(())
    }

    fn receive(&mut self, message: Message, awaited: &mut Awaited) {
        self.heard = Instant::now();
        match message {
            Message::Event(event, path) => {
                let fired = self.watchers.extract_if(.., |(watch, _)| watch.fires_on(event, &path));
                fired.for_each(|(_, watcher)| _ = watcher.send(event));
            }
            Message::Response { zxid, response, watch } => {
                let Call { answer, watcher, .. } = awaited.0.pop_front().unwrap();
                self.zxid = zxid;
                self.watchers.extend(watch.zip(watcher));
                let _ = answer.send(Ok(response));
            }
        }
    }
}

/// A request that no caller waits for.
fn own(request: Request) -> Call {
    Call { request, answer: oneshot::channel().0, watcher: None }
}

/// The calls that have been sent on one connection, and fail with it.
#[derive(Default)]
struct Awaited(VecDeque<Call>);

impl Drop for Awaited {
    fn drop(&mut self) {
        for call in self.0.drain(..) {
            let _ = call.answer.send(Err(Error::Custom("the connection broke".into())));
        }
    }
}
