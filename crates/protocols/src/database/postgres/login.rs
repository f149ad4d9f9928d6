//! Logging in to a server: for a client that is connecting, and again by ourselves when its session moves.
//!
//! An answer to a SCRAM or md5 challenge is good for one login, so a move needs the password itself. The client is
//! asked for it only where nobody else can read the answer. Otherwise it answers the server's challenge by itself.

use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use serde::{Deserialize, Serialize};

use super::message::{
    FOREIGN, LONGEST_IN_LOGIN, Message, ServerError, c_string, encode, fatal_error,
};
use super::parameters::Parameters;
use super::startup::{CancelKey, Startup};
use crate::database::{Blob, Error, Link, Socket};

const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;
const IN_THE_CLEAR: &str = "it asks for the password in the clear, without TLS";
/// More rounds of hashing than this would stall the process. The server's default is 4,096.
const MOST_ITERATIONS: u32 = 1_000_000;
/// The most that a server may send between its start-up packet and its first ReadyForQuery.
const LARGEST_GREETING: usize = 256 * 1024;

/// What opens a session.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Login {
    /// The client's start-up packet.
    pub startup: Startup,
    /// The password, if one is known.
    pub password: Option<Blob>,
}

/// The process that has a session on a server.
#[derive(Debug, Default)]
pub struct Backend {
    pub(super) key: CancelKey,
    pub(super) parameters: Parameters,
}

/// How a server has ended a login.
#[derive(Debug, Default)]
pub struct Greeting {
    /// What the client has yet to be sent: all up to the ReadyForQuery, or up to the error.
    pub bytes: Vec<u8>,
    /// The session's process.
    pub backend: Backend,
    /// Whether the client has answered the server's challenge by itself, which it can do only once.
    pub was_relayed: bool,
    /// Whether the server has asked for any proof.
    pub was_challenged: bool,
    /// Whether the client has not given the password that it was asked for.
    pub has_lost_client: bool,
}

/// Who answers a server's challenge at a client's first login.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PasswordSource {
    /// The client is asked for its password, and we answer.
    AskClient,
    /// The client answers. Unless its connection `is_private`, it is not asked for its password in the clear.
    Relay {
        /// Whether nobody else can read the client's connection.
        is_private: bool,
    },
}

impl Backend {
    /// Whether the server says that it is a replica, which it does from version 14 on.
    pub fn is_replica(&self) -> bool {
        self.parameters.get(b"in_hot_standby") == Some(b"on")
    }
}

impl Login {
    /// Logs in with no client. The password is sent in the clear only over a link that `is_private`.
    pub(in crate::database) async fn log_in(
        &self,
        server: &mut Link<impl Socket>,
        is_private: bool,
    ) -> Result<Backend, Error> {
        let mut greeting = Greeting::default();
        server.send(self.startup.as_bytes()).await?;
        let challenge = greeting.next_challenge(server).await?;
        self.answer(challenge, server, is_private, &mut greeting).await?;
        greeting.read_rest(server).await?;
        Ok(greeting.backend)
    }

    /// Answers the server's challenges until it has accepted the login.
    async fn answer(
        &self,
        challenge: Challenge,
        server: &mut Link<impl Socket>,
        is_private: bool,
        greeting: &mut Greeting,
    ) -> Result<(), Error> {
        let refused = |text: &str| Error::Refused(text.into());
        let password = || {
            self.password
                .as_deref()
                .ok_or_else(|| refused("it asks for a password, and none is given"))
        };
        match challenge.kind {
            OK => return Ok(()),
            CLEARTEXT if is_private => server.send(&encode(b'p', &[password()?, b"\0"])).await?,
            CLEARTEXT => return Err(refused(IN_THE_CLEAR)),
            MD5 => {
                let salt = challenge.data().try_into().map_err(|_| FOREIGN)?;
                let hash = md5_hash(self.startup.user(), password()?, salt);
                server.send(&encode(b'p', &[hash.as_bytes(), b"\0"])).await?;
            }
            SASL if challenge.offers_scram() => scram(password()?, server, greeting).await?,
            _ => {
                return Err(refused(
                    "it asks for a kind of login other than SCRAM, md5 or a password",
                ));
            }
        }
        greeting.expect(OK, server).await.map(drop)
    }
}

async fn scram(
    password: &[u8],
    server: &mut Link<impl Socket>,
    greeting: &mut Greeting,
) -> Result<(), Error> {
    let refused =
        |error: std::io::Error| Error::Refused(format!("its SCRAM exchange fails: {error}"));
    let mut exchange = ScramSha256::new(password, ChannelBinding::unsupported());
    let first = exchange.message();
    let length = (first.len() as u32).to_be_bytes();
    server.send(&encode(b'p', &[SCRAM_SHA_256.as_bytes(), b"\0", &length, first])).await?;

    let challenge = greeting.expect(SASL_CONTINUE, server).await?;
    let iterations =
        challenge.data().split(|byte| *byte == b',').find_map(|it| it.strip_prefix(b"i="));
    let iterations = iterations.and_then(|it| str::from_utf8(it).ok()?.parse::<u32>().ok());
    iterations.filter(|it| (1..=MOST_ITERATIONS).contains(it)).ok_or(FOREIGN)?;
    exchange.update(challenge.data()).map_err(refused)?;
    server.send(&encode(b'p', &[exchange.message()])).await?;
    exchange.finish(greeting.expect(SASL_FINAL, server).await?.data()).map_err(refused)
}

/// Makes a client's first login. A password that the client is asked for is left in `login`, so that another server can
/// be tried without asking again. Whatever the outcome, `greeting` then has what the client is to be sent.
pub async fn broker_login(
    login: &mut Login,
    (client, source): (&mut Link<impl Socket>, PasswordSource),
    (server, is_private): (&mut Link<impl Socket>, bool),
    greeting: &mut Greeting,
) -> Result<(), Error> {
    let outcome = async {
        server.send(login.startup.as_bytes()).await?;
        let challenge = greeting.next_challenge(server).await?;
        greeting.was_challenged = challenge.kind != OK;
        let takes_password = matches!(challenge.kind, CLEARTEXT | MD5) || challenge.offers_scram();
        if greeting.was_challenged && (source != PasswordSource::AskClient || !takes_password) {
            let is_safe = is_private && source != PasswordSource::Relay { is_private: false };
            if challenge.kind == CLEARTEXT && !is_safe {
                return Err(Error::Refused(IN_THE_CLEAR.into()));
            }
            greeting.was_relayed = true;
            relay(challenge, client, server, greeting).await?;
        } else {
            if greeting.was_challenged && login.password.is_none() {
                greeting.bytes.extend(encode(b'R', &[&CLEARTEXT.to_be_bytes()]));
                greeting.has_lost_client = true;
                let answer = ask(client, greeting).await?;
                login.password = Some(c_string(answer.body()).ok_or(FOREIGN)?.0.into());
                greeting.has_lost_client = false;
            }
            login.answer(challenge, server, is_private, greeting).await?;
        }
        greeting.bytes.extend(encode(b'R', &[&OK.to_be_bytes()]));
        greeting.read_rest(server).await
    }
    .await;
    if let Err(error) = &outcome
        && !greeting.ends_in_error()
    {
        greeting.bytes.extend(fatal_error("08004", &format!("the server cannot be used: {error}")));
    }
    outcome
}

/// Passes challenges and answers on, until the server has accepted the login.
async fn relay(
    mut challenge: Challenge,
    client: &mut Link<impl Socket>,
    server: &mut Link<impl Socket>,
    greeting: &mut Greeting,
) -> Result<(), Error> {
    while challenge.kind != OK {
        greeting.bytes.extend(match challenge.offers_scram() {
            // Channel binding cannot succeed across two connections.
            true => encode(b'R', &[&SASL.to_be_bytes(), SCRAM_SHA_256.as_bytes(), b"\0\0"]),
            false => challenge.message.0.to_vec(),
        });
        client.send(&std::mem::take(&mut greeting.bytes)).await?;
        // Which challenges are answered depends on the method, so whoever speaks next is heard.
        challenge = loop {
            tokio::select! {
                answer = Message::read(client, LONGEST_IN_LOGIN) => server.send(&answer?.0).await?,
                next = greeting.next_challenge(server) => break next?,
            }
        };
    }
    Ok(())
}

/// Sends the client what it has not had, and reads its answer.
async fn ask(client: &mut Link<impl Socket>, greeting: &mut Greeting) -> Result<Message, Error> {
    client.send(&std::mem::take(&mut greeting.bytes)).await?;
    Some(Message::read(client, LONGEST_IN_LOGIN).await?)
        .filter(|it| it.tag() == b'p')
        .ok_or(FOREIGN)
}

/// An Authentication message.
struct Challenge {
    kind: u32,
    message: Message,
}

impl Challenge {
    fn data(&self) -> &[u8] {
        &self.message.body()[4..]
    }

    fn offers_scram(&self) -> bool {
        self.kind == SASL
            && self.data().split(|byte| *byte == 0).any(|it| it == SCRAM_SHA_256.as_bytes())
    }
}

impl Greeting {
    /// Reads the server's next message, and keeps any but an Authentication for the client. Safe to cancel.
    async fn next(&mut self, server: &mut Link<impl Socket>) -> Result<Message, Error> {
        let message = Message::read(server, LONGEST_IN_LOGIN).await?;
        if message.tag() != b'R' {
            self.bytes.extend(&message.0);
        }
        match message.tag() {
            b'E' => Err(ServerError::parse(message.body()).into()),
            _ if self.bytes.len() > LARGEST_GREETING => Err(FOREIGN),
            _ => Ok(message),
        }
    }

    async fn next_challenge(&mut self, server: &mut Link<impl Socket>) -> Result<Challenge, Error> {
        loop {
            let message = self.next(server).await?;
            match (message.tag(), message.body().first_chunk()) {
                (b'R', Some(kind)) => {
                    return Ok(Challenge { kind: u32::from_be_bytes(*kind), message });
                }
                (b'v' | b'N', _) => {}
                _ => return Err(FOREIGN),
            }
        }
    }

    async fn expect(
        &mut self,
        kind: u32,
        server: &mut Link<impl Socket>,
    ) -> Result<Challenge, Error> {
        Some(self.next_challenge(server).await?).filter(|it| it.kind == kind).ok_or(FOREIGN)
    }

    /// Reads what follows an accepted login.
    async fn read_rest(&mut self, server: &mut Link<impl Socket>) -> Result<(), Error> {
        loop {
            let message = self.next(server).await?;
            match message.tag() {
                b'S' => _ = self.backend.parameters.update(message.body()),
                b'K' => self.backend.key = Blob::from(message.body()).into(),
                b'Z' => return Ok(()),
                b'N' => {}
                _ => return Err(FOREIGN),
            }
        }
    }

    fn ends_in_error(&self) -> bool {
        let mut frames = super::Frames::default();
        let mut rest = &self.bytes[..];
        std::iter::from_fn(|| frames.next(&mut rest).ok()?).last().is_some_and(|it| it.tag == b'E')
    }
}
