//! The steps of a database connection that need a conversation with a server. They run on the tokio runtime.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::time::{sleep, timeout};
use zklb_client::relay::RelayConnector;
use zklb_log::access::{self, Ending};
use zklb_log::{info, warn};
use zklb_net::Backoff;
use zklb_protocols::database::{Error, Link, Login, Occasion, Pin, Reading, Step, Target};
use zklb_protocols::{Machine, Role};
use zklb_registry::Address;
use zklb_wire::Origin;

use super::dial::{Opened, SERVER_TIMEOUT, in_time};
use super::login::tell;
use super::roles::Roles;
use super::session::Session;
use super::{DatabaseRole, Databases};
use crate::database_link::is_private;
use crate::listener::guard::ListenerGuard;
use crate::listener::pending::origin_of;
use crate::relay::Relay;
use crate::relay::end::End;
use crate::relay::lent::Lent;

/// How long the session's own server has to tell its state while it is usable. The connection is lost if it does not,
/// so this is long.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a client is held while a target catches up with what it has seen: in a move for balance, and otherwise.
const SHORT_CATCH_UP: Duration = Duration::from_millis(20);
const LONG_CATCH_UP: Duration = Duration::from_millis(250);
const CATCH_UP_POLLS: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(20));

/// A session on another server, which waits to be given the connection's state.
pub(crate) struct Prepared {
    opened: Opened,
    target: Target,
    pub(super) opened_at: Instant,
}

impl Databases {
    /// Opens a session on a server that has the right role, and is not among those that have been `tried`.
    pub(in crate::listener) async fn prepare(
        &self,
        connector: &RelayConnector,
        login: &Login,
        origin: Origin,
        mut tried: Vec<Address>,
    ) -> Result<Box<Prepared>, Pin> {
        let _turn = self.moves.acquire().await;
        let mut failure = Pin::Refused("there is none".into());
        loop {
            let attempt = async {
                let Some(mut opened) = self.open(connector, origin, &mut tried).await? else {
                    return Ok(None);
                };
                let is_private = is_private(&opened.link);
                let target = in_time(login.log_in(&mut opened.link, is_private)).await?;
                Ok(Some(Prepared { opened, target, opened_at: Instant::now() }))
            };
            failure = match attempt.await {
                Ok(None) => return Err(failure),
                Ok(Some(it))
                    if it.target.role() == Some(Role::Replica)
                        && self.settings.role == DatabaseRole::Primary =>
                {
                    Pin::NoPrimary
                }
                Ok(Some(prepared)) => return Ok(prepared.into()),
                Err(error) => as_pin(error),
            };
        }
    }

    /// Completes once others have been usable in place of `server` for as long as a server has to answer.
    async fn replaced(&self, server: &Address) {
        let is_replaced =
            |roles: &Roles| !roles.usable.is_empty() && !roles.usable.contains(server);
        let _ = self.roles.subscribe().wait_for(is_replaced).await;
        sleep(SERVER_TIMEOUT).await;
    }
}

/// Why the target of a move has not taken the session.
fn as_pin(error: Error) -> Pin {
    if let Error::Pinned(pin) = error { pin } else { Pin::Refused(error.to_string()) }
}

/// Why a step has not ended as it was meant to.
enum Setback {
    /// The session is as it was.
    Stays(Pin),
    /// The connection to its own server is of no more use.
    SourceFailed(Error),
    /// The connection must end.
    Ends(Ending),
}

impl From<Pin> for Setback {
    fn from(pin: Pin) -> Self {
        Self::Stays(pin)
    }
}

/// A connection that is off the event loop.
struct Suspended {
    relay: Box<Relay<ListenerGuard>>,
    session: Box<Session>,
}

/// Takes `step`, and returns the connection unless it has ended.
pub(in crate::listener) async fn take(
    step: Step,
    mut relay: Box<Relay<ListenerGuard>>,
) -> Option<Relay<ListenerGuard>> {
    let mut connection = Suspended { session: relay.guard.database.take()?, relay };
    let outcome = match step {
        Step::ReadState(reading) => connection.read_state(reading).await,
        Step::Switch(occasion) => connection.switch(occasion).await,
        Step::Relocate => connection.relocate().await,
        Step::Close => Err(Setback::Ends(connection.cause_of_close())),
        Step::FindTarget => Ok(()),
    };
    let Suspended { mut relay, mut session } = connection;
    let client = relay.history.arrival.client;
    let ending = match outcome {
        Ok(()) => None,
        Err(Setback::Stays(pin)) if step == Step::Relocate && !pin.is_passing() => {
            warn!(
                "closed the connection from {client}, whose server has gone or lost its role: {pin}"
            );
            Some(Ending::ServerStopped)
        }
        Err(Setback::Stays(pin)) => {
            if !matches!(step, Step::ReadState(_)) && session.database.pin().as_ref() != Some(&pin)
            {
                info!("the connection from {client} cannot move for now: {pin}");
            }
            session.database.stay(pin, Instant::now());
            relay.guard.stream.stay();
            None
        }
        Err(Setback::SourceFailed(_)) if session.database.outlasts_server() => {
            relay.detach_server(Instant::now());
            None
        }
        Err(Setback::SourceFailed(error)) => {
            warn!("closed the connection from {client}, whose server has failed: {error}");
            Some(Ending::Error(access::Peer::Server))
        }
        Err(Setback::Ends(ending)) => Some(ending),
    };
    if let Some(ending) = ending {
        tell(&mut relay.ends.client, &session.database.goodbye()).await;
        let _ = relay.ends.server.write(session.database.termination());
        relay.end_in_order(ending);
        return None;
    }
    relay.guard.database = Some(session);
    Some(*relay)
}

impl Suspended {
    fn cause_of_close(&self) -> Ending {
        let databases = self.session.databases();
        let is_evicted =
            databases.roles.borrow().standing(self.relay.guard.stream.server().0).is_evicted();
        if !is_evicted && !self.session.database.has_lost_server() {
            return Ending::Moved;
        }
        let cause = match self.session.database.pin() {
            Some(pin) => pin.to_string(),
            None if databases.roles.borrow().usable.is_empty() => {
                databases.roles.borrow().explain_lack().into()
            }
            None => Pin::Busy.to_string(),
        };
        let client = self.relay.history.arrival.client;
        warn!(
            "closed the connection from {client}, whose server has gone or lost its role: {cause}"
        );
        Ending::ServerStopped
    }

    async fn read_state(&mut self, reading: Reading) -> Result<(), Setback> {
        let databases = self.session.databases().clone();
        let database = &mut self.session.database;
        let Relay { guard, ends, .. } = &mut *self.relay;
        let server = guard.stream.server().0;
        let source =
            Lent::new(&mut ends.server).inspect_err(|_| database.skip_reading(Instant::now()));
        let mut source = Link::new(source.map_err(|error| Pin::Refused(error.to_string()))?);
        let read = tokio::select! {
            read = database.read_state(&mut source, reading, Instant::now()) => read,
            _ = timeout(SOURCE_TIMEOUT, databases.replaced(server)) => Err(io::Error::from(io::ErrorKind::TimedOut).into()),
        };
        if read.is_ok() {
            databases.roles.borrow().complete(server, database.position_mut());
        }
        read.map_err(|error| match error {
            Error::Pinned(pin) => Setback::Stays(pin),
            error => Setback::SourceFailed(error),
        })
    }

    async fn switch(&mut self, occasion: Occasion) -> Result<(), Setback> {
        let Some(prepared) = self.session.take_target() else { return Ok(()) };
        self.session.database.login()?;
        if self.session.database.needs_reading(Reading::BeforeMove) {
            self.read_state(Reading::BeforeMove).await?;
        }
        self.move_to(*prepared, occasion).await
    }

    async fn relocate(&mut self) -> Result<(), Setback> {
        let login = self.session.database.login()?;
        if self.session.database.needs_reading(Reading::BeforeLoss) {
            self.read_state(Reading::BeforeLoss).await?;
        }
        if !self.session.has_consulted && self.session.database.must_consult_old_server() {
            self.consult_old_server(&login).await?;
        }
        let shared = self.relay.guard.shared.clone();
        let origin = origin_of(&self.relay.ends.client, self.relay.history.arrival.client);
        let prepared =
            self.session.databases().prepare(&shared.connector, &login, origin, Vec::new()).await?;
        self.move_to(*prepared, Occasion::Necessity).await
    }

    /// Fails if the old server has meant to end the session, as it has if it now refuses the session's login.
    async fn consult_old_server(&mut self, login: &Login) -> Result<(), Setback> {
        let databases = self.session.databases().clone();
        let _turn = databases.moves.acquire().await;
        let server = self.relay.guard.stream.server().0;
        if !databases.roles.borrow().running().any(|it| it == server) {
            return Ok(());
        }
        let old = async {
            let mut link = databases.dial(server).await?;
            let is_private = is_private(&link);
            in_time(login.log_in(&mut link, is_private)).await
        };
        self.session.has_consulted = match old.await {
            Ok(old) => self.session.database.consult(old),
            Err(error) => !matches!(error, Error::Refused(_) | Error::Full(_)),
        };
        self.session
            .has_consulted
            .then_some(())
            .ok_or(Setback::Ends(Ending::Closed(access::Peer::Server)))
    }

    async fn move_to(&mut self, prepared: Prepared, occasion: Occasion) -> Result<(), Setback> {
        let Prepared { opened: Opened { stream, mut link }, mut target, .. } = prepared;
        let databases = self.session.databases().clone();
        let complete = |target: &mut Target| {
            databases.roles.borrow().complete(stream.server().0, target.position_mut())
        };
        complete(&mut target);
        // An old snapshot may name a history that both servers have left since.
        if self.session.database.check_progress(&target) == Err(Pin::Diverged)
            && self.session.database.can_be_read()
        {
            self.read_state(Reading::BeforeLoss).await?;
        }
        let database = &mut self.session.database;
        let limit = if occasion == Occasion::Balance { SHORT_CATCH_UP } else { LONG_CATCH_UP };
        let restore = async {
            let began = Instant::now();
            let mut backoff = CATCH_UP_POLLS;
            while database.check_progress(&target) == Err(Pin::Behind) && began.elapsed() < limit {
                target.refresh(&mut link).await?;
                complete(&mut target);
                if database.check_progress(&target).is_err() {
                    sleep(backoff.next_pause()).await;
                }
            }
            database.restore(target, &mut link).await
        };
        in_time(restore).await.map_err(as_pin)?;

        let server =
            End::from_tokio(link.socket).map_err(|_| Setback::Ends(Ending::InternalError))?;
        let _ = self.relay.ends.server.write(database.termination());
        self.session.arrive_at(stream.server().0);
        self.relay.guard.stream = stream;
        self.relay.switch_server(server, Bytes::new());
        Ok(())
    }
}
