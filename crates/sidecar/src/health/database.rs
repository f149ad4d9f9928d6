//! A check that logs in to a database, and what its observer publishes of the answer.

use std::path::PathBuf;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use zklb_net::tls::ClientTls;
use zklb_protocols::StreamProtocol;
use zklb_protocols::database::{Blob, Report, postgres, redis};
use zklb_registry::{Address, Folder, Leadership, Live, PauseOrder, Pauses, Registry, Replication};

use super::error::ProbeError;
use super::lag::LagMeter;
use crate::{database_link, secret_file};

/// The pause between checks during and just after a pause of the service, whose clients wait for a new primary.
const HURRIED_INTERVAL: Duration = Duration::from_millis(100);
/// For how long the checks stay hurried once a pause has ended.
const HURRIED_FOR: Duration = Duration::from_secs(3);
/// How long a replica's check waits to learn the primary's position.
const READ_WITHIN: Duration = Duration::from_millis(500);

/// How an [`Observer`](crate::Observer) of PostgreSQL or Redis logs in, and how far a replica may fall behind.
#[derive(Clone, Debug)]
#[must_use]
pub struct DatabaseCheck {
    user: Option<String>,
    password_file: Option<PathBuf>,
    tls: Option<ClientTls>,
    max_lag: Duration,
}

impl Default for DatabaseCheck {
    fn default() -> Self {
        Self { user: None, password_file: None, tls: None, max_lag: Duration::from_secs(10) }
    }
}

/// Two are equal if both have TLS or neither has, since what its files hold cannot be compared.
impl PartialEq for DatabaseCheck {
    fn eq(&self, other: &Self) -> bool {
        let Self { user, password_file, tls, max_lag } = other;
        (&self.user, &self.password_file, self.tls.is_some(), &self.max_lag)
            == (user, password_file, tls.is_some(), max_lag)
    }
}

impl Eq for DatabaseCheck {}

impl DatabaseCheck {
    /// The user who logs in. The default is `postgres`, or Redis's default user.
    pub fn user(self, user: impl Into<Option<String>>) -> Self {
        Self { user: user.into(), ..self }
    }

    /// A file whose first line is that user's password. It is read for each check.
    pub fn password_file(self, path: impl Into<Option<PathBuf>>) -> Self {
        Self { password_file: path.into(), ..self }
    }

    /// Logs in only with TLS.
    pub fn tls(self, tls: impl Into<Option<ClientTls>>) -> Self {
        Self { tls: tls.into(), ..self }
    }

    /// How long a replica may lack a write of the primary's before listeners stop reading from it. The default is 10 s.
    pub fn max_lag(self, max_lag: Duration) -> Self {
        Self { max_lag, ..self }
    }

    pub(crate) async fn password(&self) -> std::io::Result<Option<Blob>> {
        let Some(path) = &self.password_file else { return Ok(None) };
        Ok(Some(
            secret_file::read(path).await?.lines().next().unwrap_or_default().as_bytes().into(),
        ))
    }

    pub(super) async fn log_in(
        &self,
        socket: TcpStream,
        server: &Address,
        protocol: StreamProtocol,
    ) -> Result<Report, ProbeError> {
        let password = self.password().await.map_err(ProbeError::PasswordFile)?;
        let mut link = database_link::open(socket, server, protocol, self.tls.as_ref()).await?;
        let user = self.user.as_deref();
        let is_private = database_link::is_private(&link);
        Ok(match protocol {
            StreamProtocol::Postgres => {
                postgres::check(
                    &mut link,
                    user.unwrap_or("postgres"),
                    password.as_ref(),
                    is_private,
                )
                .await?
            }
            _ => redis::check(&mut link, user, password.as_ref()).await?,
        })
    }
}

/// What the observer of a database follows in ZooKeeper: the primary's position, and any pause.
pub(super) struct Surroundings {
    folder: Folder,
    pause: Live<Option<PauseOrder>>,
    hurried_until: Instant,
    /// The latest check that a pause has asked for.
    checked_after: Option<u64>,
    lag: LagMeter,
}

impl Surroundings {
    pub(super) fn new(registry: &Registry) -> Self {
        Self {
            folder: Folder::new(registry),
            pause: Pauses::new(registry).follow(),
            hurried_until: Instant::now(),
            checked_after: None,
            lag: LagMeter::default(),
        }
    }

    /// Reads what a check that begins now is compared with. `last` is what has been published so far.
    pub(super) async fn before_check(&mut self, last: Option<&Replication>) {
        if let Some(order) = self.pause.get() {
            self.hurried_until = Instant::now() + HURRIED_FOR;
            self.checked_after = order.check.or(self.checked_after);
        }
        if last.is_some_and(Replication::is_primary) {
            self.lag = LagMeter::default();
            return;
        }
        let listed = timeout(READ_WITHIN, self.folder.read()).await.ok().and_then(Result::ok);
        let records = listed.iter().flat_map(|it| it.entries()).map(|entry| &entry.record);
        let primary =
            Leadership::among(records, None).primary().and_then(|it| it.replication.as_ref());
        self.lag.note_primary(primary.map(|it| &it.position), Instant::now().into());
    }

    /// What is to be published after a check has given `report`.
    pub(super) fn replication(
        &mut self,
        mut report: Report,
        check: &DatabaseCheck,
        last: Option<&Replication>,
    ) -> Replication {
        // A replica tells its timeline only while it streams.
        report.position.complete(last.map(|it| &it.position.history), None);
        let was_lagging = last.filter(|it| !it.is_primary()).map(|it| it.is_lagging);
        let (lag, is_lagging) = self.lag.judge(&report.position, was_lagging, check.max_lag);
        Replication {
            position: report.position,
            lag_ms: lag.map(|lag| lag.as_millis() as u64),
            is_lagging,
            checked_after: self.checked_after,
        }
    }

    /// Whether the service is paused or has just been, so that its servers may be restarted on purpose.
    pub(super) fn is_hurried(&self) -> bool {
        Instant::now() < self.hurried_until
    }

    /// Completes when a pause calls for the next check ahead of its time.
    pub(super) async fn hurry(&mut self) {
        let limit = if self.is_hurried() { HURRIED_INTERVAL } else { Duration::MAX };
        let _ = timeout(limit, self.pause.next()).await;
    }
}
