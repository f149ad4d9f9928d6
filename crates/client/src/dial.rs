//! One handshake with one server. Whatever it finds out goes into the roster.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::io::Errno;
use tokio::net::TcpStream;
use tokio::time::timeout;
use zklb_balance::Count;
use zklb_registry::Address;
use zklb_wire::{Frame, Hello, Link, LinkError, MAX_HELLO, Reason, Role};

use crate::error::ConnectError;
use crate::shared_roster::SharedRoster;

/// Our share of a server's count in the roster: a handshake at first, then a session.
pub(crate) struct Claim {
    roster: SharedRoster,
    pub(crate) server: Address,
    landed: bool,
}

impl Claim {
    /// `locked` is `roster`, so that no other pick comes between choosing a server and claiming it.
    pub(crate) fn new(
        roster: &SharedRoster,
        locked: &mut zklb_balance::Roster<Address>,
        server: Address,
    ) -> Self {
        locked.dialing(&server);
        Self { roster: roster.clone(), server, landed: false }
    }

    fn heard(&mut self, count: zklb_wire::Count, landed: bool) -> Count {
        let zklb_wire::Count { connections, weight, ramp, revision } = count;
        let (count, mut roster) =
            (Count { connections, weight, ramp, revision }, self.roster.lock());
        if landed {
            roster.landed(&self.server, Instant::now());
            self.landed = true;
        }
        roster.heard(&self.server, count, Instant::now());
        count
    }

    fn failed(&self, cause: impl ToString) -> Answer {
        self.roster.lock().failed(&self.server, Instant::now());
        Answer::Failed(cause.to_string())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut roster = self.roster.lock();
        if self.landed { roster.closed(&self.server) } else { roster.gave_up(&self.server) }
    }
}

/// An open session on a server.
pub(crate) struct Placed {
    pub(crate) link: Link<TcpStream>,
    pub(crate) claim: Claim,
    pub(crate) max_payload: usize,
}

/// A seat on a server. Dropping it gives it back.
pub(crate) struct Seat {
    link: Link<TcpStream>,
    claim: Claim,
    heartbeat: Duration,
    pub(crate) load: f64,
}

pub(crate) enum Answer {
    Welcome(Placed),
    Seat(Seat),
    AboveCeiling,
    Full,
    /// The server will not have us, for another reason.
    Refused(Reason, String),
    Failed(String),
}

/// Says `hello` to the claimed server.
pub(crate) async fn dial(claim: Claim, hello: Hello) -> Answer {
    let (heartbeat, began) = (hello.heartbeat, Instant::now());
    let exchange = async {
        let stream = TcpStream::connect(claim.server.as_pair()).await?;
        stream.set_nodelay(true)?;
        ask(Link::new(stream, MAX_HELLO), Frame::Hello(hello)).await
    };
    let outcome = within_limit(heartbeat, exchange).await;
    if outcome.is_ok() {
        claim.roster.lock().shook_hands(&claim.server, began.elapsed(), Instant::now());
    }
    interpret(outcome, claim, heartbeat)
}

impl Seat {
    pub(crate) async fn keep(self, state: Bytes) -> Result<Placed, ConnectError> {
        let Self { link, claim, heartbeat, .. } = self;
        let server = claim.server.clone();
        let outcome = within_limit(heartbeat, ask(link, Frame::Keep { state })).await;
        let cause = match interpret(outcome, claim, heartbeat) {
            Answer::Welcome(placed) => return Ok(placed),
            Answer::Refused(_, cause) | Answer::Failed(cause) => cause,
            _ => "it took its seat back".into(),
        };
        Err(ConnectError::Unavailable { causes: vec![(server, cause)] })
    }
}

type Outcome = Result<(Link<TcpStream>, Frame), LinkError>;

async fn ask(mut link: Link<TcpStream>, question: Frame) -> Outcome {
    link.queue(question);
    let answer = link.recv().await?;
    Ok((link, answer))
}

/// Three heartbeats, as in a session, but enough for a lost SYN and no more than a server waits.
async fn within_limit(heartbeat: Duration, exchange: impl Future<Output = Outcome>) -> Outcome {
    let limit = (heartbeat * 3).clamp(Duration::from_millis(1500), Duration::from_secs(5));
    timeout(limit, exchange).await.unwrap_or(Err(LinkError::Silent(limit)))
}

fn interpret(outcome: Outcome, mut claim: Claim, heartbeat: Duration) -> Answer {
    match outcome {
        Ok((mut link, Frame::Welcome { count, max_payload })) => {
            claim.heard(count, true);
            let max_payload = max_payload as usize;
            link.open(Role::Client, heartbeat, max_payload);
            Answer::Welcome(Placed { link, claim, max_payload })
        }
        Ok((link, Frame::Seat(count))) => {
            let load = claim.heard(count, false).seat();
            Answer::Seat(Seat { link, claim, heartbeat, load })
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
        Ok(_) | Err(LinkError::Frame(_)) => claim.failed("it does not speak the zklb protocol"),
        Err(LinkError::Io(error)) if is_our_shortage(&error) => Answer::Failed(error.to_string()),
        Err(error) => claim.failed(error),
    }
}

/// Running out of descriptors or memory here says nothing against the server.
fn is_our_shortage(error: &io::Error) -> bool {
    let shortages = [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOBUFS];
    Errno::from_io_error(error).is_some_and(|errno| shortages.contains(&errno))
}
