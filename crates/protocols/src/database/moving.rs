//! The conversations of a move, in the terms that both protocols share.

use std::time::Instant;

use super::session::{AnySession, Sighting, Snapshot};
use super::{Database, Error, Link, Pin, Reading, Socket, postgres, redis};
use crate::{Peer, Position, Progress, Role};

/// What it takes to open a session as the client has.
#[derive(Clone, Debug)]
pub enum Login {
    /// A start-up packet and a password.
    Postgres(postgres::Login),
    /// The command that has authenticated the connection.
    Redis(redis::Login),
}

/// A new session on a server, which has yet to be given the state of the old one.
#[derive(Debug)]
pub struct Target {
    /// `None` if Redis does not show itself to a client that has yet to log in.
    server: Option<Sighting>,
    postgres: Option<postgres::Backend>,
}

impl Login {
    /// Opens a session. Unless the link `is_private`, no password is sent over it in the clear that the client would
    /// not have sent so.
    pub async fn log_in(
        &self,
        link: &mut Link<impl Socket>,
        is_private: bool,
    ) -> Result<Target, Error> {
        match self {
            Self::Postgres(login) => {
                let backend = login.log_in(link, is_private).await?;
                let server = postgres::sight(link).await?;
                Ok(Target { server: Some(server), postgres: Some(backend) })
            }
            Self::Redis(login) => Ok(Target { server: login.log_in(link).await?, postgres: None }),
        }
    }
}

impl Target {
    /// Asks the server again how far it has come.
    pub async fn refresh(&mut self, link: &mut Link<impl Socket>) -> Result<(), Error> {
        self.server = Some(match self.postgres {
            Some(_) => postgres::sight(link).await?,
            None => redis::sight(link).await?,
        });
        Ok(())
    }

    /// The server's position, if the session's user may ask for that, in order to [complete](Position::complete) it.
    pub fn position_mut(&mut self) -> Option<&mut Position> {
        self.server.as_mut().map(|it| &mut it.position)
    }

    /// The server's role, if the session's user may ask for that.
    pub fn role(&self) -> Option<Role> {
        self.server.as_ref().map(|it| it.position.role)
    }
}

impl Database {
    /// What another server must be told to open the same session.
    pub fn login(&self) -> Result<Login, Pin> {
        match (&self.state.session, self.state.session.get().pin()) {
            (AnySession::Postgres(session), None) => Ok(Login::Postgres(session.login().clone())),
            (AnySession::Redis(session), None) => Ok(Login::Redis(session.login())),
            (_, pin) => Err(pin.unwrap_or(Pin::Unfollowed)),
        }
    }

    /// Whether a move must first [read the state](Self::read_state). A session that can stay on a primary is asked more
    /// than its snapshot has.
    pub fn needs_reading(&self, reading: Reading) -> bool {
        let is_enough = |snapshot: &Snapshot| {
            reading != Reading::BeforeMove || snapshot.server.position.role == Role::Replica
        };
        self.can_be_read() && !self.state.snapshot.as_deref().is_some_and(is_enough)
    }

    /// Whether its own server can still be asked.
    pub fn can_be_read(&self) -> bool {
        !self.state.has_lost_server && !self.state.session.get().is_refused()
    }

    /// The position at which its state was read, in order to [complete](Position::complete) it.
    pub fn position_mut(&mut self) -> Option<&mut Position> {
        self.state.snapshot.as_mut().map(|it| &mut it.server.position)
    }

    /// Takes in that its state cannot be read for now, so that nothing waits for that.
    pub fn skip_reading(&mut self, now: Instant) {
        self.asked_at = Some(now);
    }

    /// Asks the session's own server for its state. The session must be at rest.
    pub async fn read_state(
        &mut self,
        source: &mut Link<impl Socket>,
        reading: Reading,
        now: Instant,
    ) -> Result<(), Error> {
        if let Some(pin) = self.state.session.get().pin() {
            return Err(pin.into());
        }
        self.asked_at = Some(now);
        let read = match &mut self.state.session {
            AnySession::Postgres(session) => {
                session.read_state(source, reading, &mut self.state.outbox).await.map(Some)
            }
            AnySession::Redis(session) => session.read_state(source).await,
            AnySession::Opaque(pin) => Err(pin.clone().into()),
        };
        let outcome = match read {
            Ok(snapshot) => {
                self.state.snapshot = snapshot.map(Box::new);
                self.obstacle = None;
                Ok(())
            }
            // An earlier snapshot is still true, since the session has run nothing.
            Err(error) if error.is_fatal() => return Err(error),
            Err(error) => {
                let pin = match error {
                    Error::Pinned(pin) => pin,
                    error => Pin::Unreadable(error.to_string()),
                };
                self.state.snapshot.take_if(|_| pin != Pin::SequenceValue);
                self.stay(pin.clone(), now);
                Err(pin.into())
            }
        };
        self.take_unread(Peer::Server, &source.take_unread());
        outcome
    }

    /// Whether a new session on the old server must be [consulted](Self::consult) before the session goes elsewhere.
    pub fn must_consult_old_server(&self) -> bool {
        let is_refused = self.state.session.get().is_refused();
        let may_be_dismissed = self.as_postgres().is_none_or(postgres::Session::was_terminated);
        is_refused && self.state.snapshot.is_none()
            || !is_refused && self.state.has_lost_server && may_be_dismissed
    }

    /// Takes in a new session on the `old` server, and returns whether the client may go on.
    ///
    /// If that server has ended the connection and is just as it was, an operator or a timeout has meant to end the
    /// session. If it has refused writes, it can no longer be asked on the session's own connection.
    pub fn consult(&mut self, old: Target) -> bool {
        let Some(server) = old.server else { return false };
        if self.state.session.get().is_refused() {
            self.state.snapshot = Some(Snapshot { server, postgres: None }.into());
            return true;
        }
        self.state.snapshot.as_ref().is_some_and(|snapshot| !snapshot.server.is_same_as(&server))
    }

    /// Whether `target` has every write that the session may have seen.
    pub fn check_progress(&self, target: &Target) -> Result<(), Pin> {
        let redis = match &self.state.session {
            AnySession::Redis(session) => Some(session),
            _ => None,
        };
        let progress = match (&self.state.snapshot, &target.server) {
            _ if redis.is_some_and(|it| !it.has_seen_data()) => Progress::Reached,
            (Some(snapshot), Some(_))
                if redis.is_some_and(|it| {
                    it.may_have_lost_writes(&snapshot.server, target.server.as_ref())
                }) =>
            {
                Progress::Diverged
            }
            (Some(snapshot), Some(server)) => {
                server.position.progress_from(&snapshot.server.position)
            }
            _ => return Err(Pin::Unreadable("a server does not tell its position".into())),
        };
        match progress {
            Progress::Reached => Ok(()),
            Progress::Behind => Err(Pin::Behind),
            Progress::Diverged => Err(Pin::Diverged),
        }
    }

    /// Makes the session again on `target`. From then on the caller must use `link` in place of the old connection.
    /// After a failure the session is as it was, and `link` is of no use.
    pub async fn restore(
        &mut self,
        target: Target,
        link: &mut Link<impl Socket>,
    ) -> Result<(), Error> {
        self.check_progress(&target)?;
        let state = self.state.snapshot.as_ref().and_then(|it| it.postgres.as_ref());
        match (&mut self.state.session, state, target.postgres) {
            (AnySession::Postgres(session), Some(state), Some(backend)) => {
                session.restore(state, backend, link, &mut self.state.outbox).await?;
            }
            (AnySession::Redis(session), ..) => {
                let refused = session.restore(link).await?;
                self.state.held.splice(..0, refused);
            }
            _ => return Err(Pin::Unfollowed.into()),
        }
        if let (Some(snapshot), Some(server)) = (&mut self.state.snapshot, target.server) {
            snapshot.server = server;
        }
        self.state.has_lost_server = false;
        self.obstacle = None;
        self.take_unread(Peer::Server, &link.take_unread());
        Ok(())
    }

    /// The message with which a client ends its session in order.
    pub fn termination(&self) -> &'static [u8] {
        if self.as_postgres().is_some() { postgres::TERMINATE } else { b"" }
    }

    /// Gives the client the refusals that were kept from it, since no other server is to have those requests.
    pub(super) fn give_up_retry(&mut self) {
        if let AnySession::Redis(session) = &mut self.state.session {
            session.give_up_retry(&mut |passed| self.state.outbox.extend_from_slice(passed));
        }
    }
}
