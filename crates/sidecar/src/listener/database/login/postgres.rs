//! The opening of a PostgreSQL connection, up to its first ReadyForQuery.

use std::io;
use std::sync::atomic::Ordering;
use std::time::Instant;

use tokio::time::timeout;
use zklb_log::warn;
use zklb_protocols::Peer;
use zklb_protocols::database::postgres::{
    Greeting, Login, Opening, PasswordSource, SSL_REQUEST, Session, Startup, broker_login,
    fatal_error, read_opening, request_tls,
};
use zklb_protocols::database::{Blob, Database, Error, Link, Pin};

use super::{Admitted, CLIENT_TIMEOUT, Entrance, Refusal, tell};
use crate::database_link::is_private;
use crate::listener::database::dial::{Opened, in_time};
use crate::listener::database::{DatabaseRole, passfile};
use crate::relay::end::End;
use crate::relay::lent::Lent;
use crate::secret_file;

/// The SQLSTATE of a server that takes no connections at present.
const CANNOT_CONNECT_NOW: &str = "57P03";
const INVALID_AUTHORIZATION: &str = "28000";
/// A client may ask for GSSAPI and then for TLS, before its start-up packet.
const MOST_PACKETS: usize = 3;

impl Entrance<'_> {
    pub(super) async fn admit_to_postgres(
        &mut self,
        client: &mut End,
    ) -> Result<Admitted, Refusal> {
        let outcome = self.negotiate(client).await;
        if let Err(Refusal::NoServer(cause)) = &outcome {
            tell(client, &fatal_error(CANNOT_CONNECT_NOW, &format!("zklb: {cause}"))).await;
        }
        outcome
    }

    async fn negotiate(&mut self, client: &mut End) -> Result<Admitted, Refusal> {
        let settings = &self.databases.settings;
        let takes_tls = settings.listen_tls.is_some();
        // Saying no for a server that would have said yes would take away the encryption that the client would have
        // had.
        let passes_tls = !takes_tls && settings.server_tls.is_none();
        let mut server = None;
        for _ in 0..MOST_PACKETS {
            let is_plain = client.is_plain();
            let mut link = Link::new(Lent::new(client)?);
            let opening = timeout(CLIENT_TIMEOUT, read_opening(&mut link))
                .await
                .map_err(io::Error::from)??;
            let unread = link.take_unread();
            let request = match opening {
                Opening::Cancel(key) => {
                    let _ = timeout(CLIENT_TIMEOUT, self.databases.cancel(key)).await;
                    return Err(Refusal::Done);
                }
                Opening::Startup(_) if takes_tls && is_plain => {
                    link.send(&fatal_error(
                        INVALID_AUTHORIZATION,
                        "zklb: this listener takes only TLS",
                    ))
                    .await?;
                    return Err(Refusal::Client(Error::Refused("it has not asked for TLS".into())));
                }
                Opening::Startup(startup) => {
                    drop(link);
                    let mut admitted = self.log_in(client, startup, server).await?;
                    admitted.database.take_unread(Peer::Client, &unread);
                    return Ok(admitted);
                }
                Opening::DirectTls if passes_tls => {
                    let mut admitted = self.pass_through(Pin::Encrypted, server).await?;
                    admitted.database.take_unread(Peer::Client, &unread);
                    return Ok(admitted);
                }
                Opening::SslRequest | Opening::DirectTls if takes_tls && is_plain => {
                    link.send(if unread.is_empty() { b"S" } else { b"" }).await?;
                    drop(link);
                    self.accept_tls(client, unread).await?;
                    continue;
                }
                Opening::DirectTls => return Err(Refusal::Client(Error::Foreign("PostgreSQL"))),
                Opening::SslRequest => SSL_REQUEST.into(),
                Opening::GssRequest(request) => request,
            };
            if passes_tls {
                let asked = self.ask_for_encryption(&request, server.take()).await;
                // A client shows no error that comes in answer to this request.
                if asked.is_err() {
                    link.send(b"N").await?;
                    let _ = timeout(CLIENT_TIMEOUT, read_opening(&mut link)).await;
                }
                let (asked, agrees) = asked?;
                if agrees {
                    let answer = if *request == SSL_REQUEST { b"S" } else { b"G" };
                    let admitted = self.pass_through(Pin::Encrypted, Some(asked)).await?;
                    return Ok(Admitted { greeting: answer.into(), ..admitted });
                }
                server = Some(asked);
            }
            link.send(b"N").await?;
        }
        Err(Refusal::Client(Error::Foreign("PostgreSQL")))
    }

    async fn server_or_next(&mut self, server: Option<Opened>) -> Result<Opened, Refusal> {
        match server {
            Some(server) => Ok(server),
            None => self.next_server().await.map_err(Refusal::NoServer),
        }
    }

    /// Sends the client's `request` to a server, and returns that with whether it agrees.
    async fn ask_for_encryption(
        &mut self,
        request: &Blob,
        mut first: Option<Opened>,
    ) -> Result<(Opened, bool), Refusal> {
        loop {
            let mut server = self.server_or_next(first.take()).await?;
            match in_time(request_tls(&mut server.link, request)).await {
                Ok(agrees) => return Ok((server, agrees)),
                Err(error) => self.note_failure(&server, &error)?,
            }
        }
    }

    async fn pass_through(
        &mut self,
        pin: Pin,
        server: Option<Opened>,
    ) -> Result<Admitted, Refusal> {
        if pin == Pin::Encrypted && !self.databases.has_passed_tls.swap(true, Ordering::Relaxed) {
            warn!(
                "a client's TLS ends at the server, so its connection can neither move nor pause; give this listener \
                 --database-tls-ca, and --listen-tls-cert for clients on other hosts"
            );
        }
        let server = self.server_or_next(server).await?;
        Ok(Admitted {
            server,
            database: Database::opaque(pin, Instant::now()),
            greeting: Vec::new(),
        })
    }

    async fn log_in(
        &mut self,
        client: &mut End,
        startup: Startup,
        mut first: Option<Opened>,
    ) -> Result<Admitted, Refusal> {
        if !startup.is_ordinary() {
            let mut admitted = self.pass_through(Pin::Replication, first).await?;
            admitted.database.take_unread(Peer::Client, startup.as_bytes());
            return Ok(admitted);
        }
        let filed = self.filed_password(&startup).await;
        let source = self.password_source(client, filed.is_some());
        let mut login = Login { startup, password: None };
        let mut link = Link::new(Lent::new(client)?);
        loop {
            let mut server = self.server_or_next(first.take()).await?;
            let mut greeting = Greeting::default();
            let is_private = is_private(&server.link);
            let brokered = broker_login(
                &mut login,
                (&mut link, source),
                (&mut server.link, is_private),
                &mut greeting,
            );
            let outcome = timeout(CLIENT_TIMEOUT, brokered).await.map_err(io::Error::from)?;
            let error = match outcome {
                Ok(())
                    if greeting.backend.is_replica()
                        && self.databases.settings.role == DatabaseRole::Primary =>
                {
                    greeting.bytes = fatal_error(
                        CANNOT_CONNECT_NOW,
                        "zklb: the server is no longer the primary",
                    );
                    Error::Unavailable("it is no longer the primary".into())
                }
                Ok(()) => {
                    // A client that has proved nothing gets nothing from the file, in case another server asks for
                    // more.
                    login.password = login.password.or(filed.filter(|_| greeting.was_challenged));
                    let can_log_in_again = login.password.is_some() || !greeting.was_challenged;
                    let session = Session::new(login, greeting.backend, can_log_in_again);
                    let mut database = Database::postgres(session, Instant::now());
                    database.take_unread(Peer::Client, &link.take_unread());
                    return Ok(Admitted { server, database, greeting: greeting.bytes });
                }
                Err(error) => error,
            };
            // The client hears the server's own words, unless another server may yet take it.
            let is_last =
                self.databases.roles.borrow().usable.iter().all(|it| self.tried.contains(it));
            let is_final =
                matches!(error, Error::Refused(_)) || matches!(error, Error::Full(_)) && is_last;
            if greeting.has_lost_client || greeting.was_relayed || is_final {
                link.send(&greeting.bytes).await?;
                return Err(Refusal::Done);
            }
            self.note_failure(&server, &error)?;
        }
    }

    /// Remembers why `server` has not taken the connection, and fails once there is no time to try another.
    fn note_failure(&mut self, server: &Opened, error: &Error) -> Result<(), Refusal> {
        let cause = format!("{}: {error}", server.server());
        if self.is_out_of_time() {
            return Err(Refusal::NoServer(cause));
        }
        self.last_error = Some(cause);
        Ok(())
    }

    async fn filed_password(&self, startup: &Startup) -> Option<Blob> {
        let text = secret_file::read(self.databases.settings.passfile.as_ref()?).await;
        let text =
            text.inspect_err(|error| warn!("cannot read the file of passwords: {error}")).ok()?;
        passfile::find(&text, self.connector.service(), startup.database(), startup.user())
    }

    /// With TLS on both sides, a server takes a relayed SCRAM exchange for an attack on its channel binding.
    fn password_source(&self, client: &End, is_on_file: bool) -> PasswordSource {
        let is_private = !client.is_plain() || self.origin.source.ip().is_loopback();
        let has_tls_twice = !client.is_plain() && self.databases.settings.server_tls.is_some();
        match is_private && (!is_on_file || has_tls_twice) {
            true => PasswordSource::AskClient,
            false => PasswordSource::Relay { is_private },
        }
    }
}
