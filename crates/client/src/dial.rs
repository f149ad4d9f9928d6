//! One handshake with one server, or one connect to a plain one. Whatever it finds out goes into the roster.

use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::io::Errno;
use tokio::net::TcpStream;
use tokio::time::timeout;
use zklb_registry::Address;
use zklb_tls::{ClientTls, Transport};
use zklb_wire::{Ask, Frame, FrameError, Hello, Link, LinkError, MAX_HELLO, Reason, Role};

use crate::claim::{Claim, Manner};
use crate::error::ConnectError;

/// An open session on a server.
pub(crate) struct Placed {
    pub(crate) link: Link<Transport>,
    pub(crate) claim: Claim,
    pub(crate) max_payload: usize,
}

/// A seat on a server. Dropping it gives it back.
pub(crate) struct Seat {
    link: Link<Transport>,
    claim: Claim,
    terms: Terms,
    pub(crate) load: f64,
}

/// What of a hello matters after it has been sent.
#[derive(Clone, Copy)]
struct Terms {
    heartbeat: Duration,
    framed: bool,
}

pub(crate) enum Answer {
    Welcome(Placed),
    Seat(Seat),
    AboveCeiling,
    Full,
    /// The server will not have us, for another reason.
    Refused(Reason, String),
    Failed(String),
    /// We could not ask.
    Unable(String),
}

/// Says `hello` to the claimed server.
pub(crate) async fn dial(claim: Claim, hello: Hello, tls: Option<&ClientTls>) -> Answer {
    let (terms, began) =
        (Terms { heartbeat: hello.heartbeat, framed: hello.stream.is_none() }, Instant::now());
    if claim.manner != Manner::Handshake {
        return dial_plain(claim, hello.ask == Ask::COUNT, terms, tls).await;
    }
    let exchange = async { ask(connect(&claim.server, tls).await?, Frame::Hello(hello)).await };
    let outcome = within_limit(terms, exchange).await;
    if outcome.is_ok() {
        claim.roster.lock().shook_hands(&claim.server, began.elapsed(), Instant::now());
    }
    interpret(outcome, claim, terms)
}

/// Answers as a server would: a connection that opens is a welcome, unless it was only a probe.
async fn dial_plain(
    mut claim: Claim,
    is_probe: bool,
    terms: Terms,
    tls: Option<&ClientTls>,
) -> Answer {
    if claim.manner == Manner::PlainButFull && !is_probe {
        return Answer::Full;
    }
    let began = Instant::now();
    let link = match within_limit(terms, connect(&claim.server, tls)).await {
        Ok(link) => link,
        Err(error) => return failure(&claim, error),
    };
    claim.connected(began, !is_probe);
    if is_probe {
        Answer::AboveCeiling
    } else {
        Answer::Welcome(Placed { link, claim, max_payload: 0 })
    }
}

async fn connect(server: &Address, tls: Option<&ClientTls>) -> Result<Link<Transport>, LinkError> {
    let socket = TcpStream::connect(server.as_pair()).await?;
    socket.set_nodelay(true)?;
    let transport = match tls {
        // Boxed, so that a plain dial does not carry the state of this handshake.
        Some(tls) => Box::pin(tls.connect(server.host().as_str(), socket)).await?,
        None => Transport::Plain(socket),
    };
    Ok(Link::new(transport, MAX_HELLO))
}

impl Seat {
    pub(crate) async fn keep(self, state: Bytes) -> Result<Placed, ConnectError> {
        let Self { link, claim, terms, .. } = self;
        let server = claim.server.clone();
        let outcome = within_limit(terms, ask(link, Frame::Keep { state })).await;
        let cause = match interpret(outcome, claim, terms) {
            Answer::Welcome(placed) => return Ok(placed),
            Answer::Refused(_, cause) | Answer::Failed(cause) | Answer::Unable(cause) => cause,
            _ => "it took its seat back".into(),
        };
        Err(ConnectError::Unavailable { causes: vec![(server, cause)] })
    }
}

type Outcome = Result<(Link<Transport>, Frame), LinkError>;

async fn ask(mut link: Link<Transport>, question: Frame) -> Outcome {
    link.queue(question);
    let answer = link.recv().await?;
    Ok((link, answer))
}

/// Three heartbeats, as in a session, but enough for a lost SYN and no more than a server waits.
async fn within_limit<T>(
    terms: Terms,
    exchange: impl Future<Output = Result<T, LinkError>>,
) -> Result<T, LinkError> {
    let limit = (terms.heartbeat * 3).clamp(Duration::from_millis(1500), Duration::from_secs(5));
    timeout(limit, exchange).await.unwrap_or(Err(LinkError::Silent(limit)))
}

fn interpret(outcome: Outcome, mut claim: Claim, terms: Terms) -> Answer {
    match outcome {
        Ok((mut link, Frame::Welcome { count, max_payload })) => {
            claim.heard(count, true);
            let max_payload = max_payload as usize;
            if terms.framed {
                link.open(Role::Client, terms.heartbeat, max_payload);
            }
            Answer::Welcome(Placed { link, claim, max_payload })
        }
        Ok((link, Frame::Seat(count))) => {
            let load = claim.heard(count, false).seat();
            Answer::Seat(Seat { link, claim, terms, load })
        }
        Ok((
            _,
            Frame::Refusal {
                reason: reason @ (Reason::AboveCeiling | Reason::Full), count, ..
            },
        )) => {
            claim.heard(count, false);
            if reason == Reason::AboveCeiling {
                return Answer::AboveCeiling;
            }
            claim.roster.lock().full(&claim.server);
            Answer::Full
        }
        Ok((_, Frame::Refusal { reason, message, .. })) => {
            claim.roster.lock().refused(&claim.server, Instant::now());
            Answer::Refused(reason, format!("refused with {message:?}"))
        }
        Ok(_) => failure(&claim, FrameError::Malformed("it is out of place").into()),
        Err(error) => failure(&claim, error),
    }
}

pub(crate) fn failure(claim: &Claim, error: LinkError) -> Answer {
    let (mut roster, now) = (claim.roster.lock(), Instant::now());
    let errno = if let LinkError::Io(error) = &error { Errno::from_io_error(error) } else { None };
    match errno {
        // Running out of descriptors or memory here says nothing against the server.
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => {}
        // Nor does running out of ports for it, but there may be some for another.
        Some(Errno::ADDRNOTAVAIL) => roster.avoid(&claim.server, now),
        _ => {
            roster.failed(&claim.server, now);
            return Answer::Failed(match error {
                LinkError::Frame(_) => "it does not speak the zklb protocol".into(),
                other => other.to_string(),
            });
        }
    }
    Answer::Unable(error.to_string())
}
