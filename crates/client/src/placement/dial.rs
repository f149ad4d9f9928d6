//! One handshake with one server, or one connect to a plain server. Whatever it finds out goes into the roster, even
//! if its search has gone on without it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};
use zklb_balance::WavePosition;
use zklb_net::KeepaliveTrigger;
use zklb_net::sys::{self, Transport};
use zklb_registry::Address;
use zklb_wire::{
    Ask, Capabilities, Frame, FrameError, Hello, Link, LinkError, Origin, Reason, Role,
};

use crate::error::ConnectError;
use crate::metrics::{Metric, Metrics};
use crate::placement::claim::{Claim, DialKind};
use crate::placement::early_data::EarlyData;
use crate::placement::identity::SessionIdentity;
use crate::placement::route::{Peer, Route};
use crate::placement::spares::Spares;
use crate::placement::stream_hello;

/// A placeholder for the origin of a stream that begins in this process. Each dial replaces it by its own socket's
/// addresses.
pub(crate) const OWN_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// An open session or stream on a server.
pub(crate) struct Placed {
    pub(crate) link: Link<Transport>,
    pub(crate) claim: Claim,
    pub(crate) max_payload: usize,
    pub(crate) capabilities: Capabilities,
}

/// A seat on a server. Dropping it gives it back.
pub(crate) struct Seat {
    link: Link<Transport>,
    claim: Claim,
    options: LinkOptions,
    pub(crate) load: f64,
}

/// How a link is to be run once its server has welcomed it.
#[derive(Clone, Copy)]
struct LinkOptions {
    heartbeat: Duration,
    framed: bool,
    is_probe: bool,
    /// All of a client's sessions time their heartbeats from this moment, so that they are sent in batches.
    epoch: Instant,
}

/// The outcome of a dial.
pub(crate) enum Answer {
    Welcome(Placed),
    Seat(Seat),
    AboveCeiling,
    Full,
    /// The server has rejected the client itself, so no other server is tried.
    Denied(String),
    /// This other server owns the session's key.
    Redirect(Address),
    /// The server has refused for another reason, such as that it is draining.
    Refused(Reason, String),
    /// The dial failed, and that counts against the server.
    Failed(Failure, String),
    /// The dial failed for a fault of this machine, which does not count towards the server's breaker.
    Unable(String),
}

/// How far a failed dial got.
#[derive(Clone, Copy)]
pub(crate) enum Failure {
    /// The connection was not accepted. The trigger says what that suggests about the server's open connections.
    Connect(KeepaliveTrigger),
    /// The connection was accepted, and then no answer came.
    Frozen,
    /// The connection was accepted, and then broke.
    Handshake,
}

impl Answer {
    /// Counts a refusal or a failure in `metrics`.
    pub(super) fn record(&self, metrics: &Metrics) {
        metrics.record(match self {
            Self::Welcome(_) | Self::Seat(_) => return,
            Self::Failed(..) | Self::Unable(_) => Metric::DialFailed,
            Self::AboveCeiling => Metric::Refused(Reason::AboveCeiling),
            Self::Full => Metric::Refused(Reason::Full),
            Self::Denied(_) => Metric::Refused(Reason::Denied),
            Self::Redirect(_) => Metric::Refused(Reason::Redirect),
            Self::Refused(reason, _) => Metric::Refused(*reason),
        });
    }
}

/// What a search adds to a hello.
#[derive(Default)]
pub(crate) struct Terms {
    /// With this, the hello's ceiling is settled once the connection is open.
    pub(super) wave_position: Option<WavePosition>,
    pub(super) early: Option<Arc<EarlyData>>,
}

/// Says `hello` to the claimed server.
pub(crate) async fn dial(mut claim: Claim, hello: Hello, terms: Terms, route: &Route) -> Answer {
    let framed = hello.stream.is_none();
    let is_probe = hello.ask == Ask::COUNT;
    let options = LinkOptions { heartbeat: hello.heartbeat, framed, is_probe, epoch: route.epoch };
    let began = Instant::now();
    if claim.kind != DialKind::Handshake {
        return dial_plain(claim, options, hello.stream, route).await;
    }
    let outcome = match route.spares.as_ref().filter(|_| !framed) {
        // Boxed, so that the dial of a session does not carry its state.
        Some(spares) => {
            let greeting = Box::pin(greet_forwarder(&mut claim, hello, terms, route, spares));
            within_limit(options, greeting).await
        }
        None => within_limit(options, greet(&mut claim, hello, terms, route)).await,
    };
    if outcome.is_ok() {
        claim.roster.lock().shook_hands(&claim.server, began.elapsed(), Instant::now().into());
    }
    interpret(outcome, claim, options)
}

async fn greet(claim: &mut Claim, mut hello: Hello, terms: Terms, route: &Route) -> Exchange {
    let link = route.connect(&claim.server, &mut claim.is_accepted, Peer::Zklb).await?;
    if let Some(origin) = hello.stream.as_mut().filter(|origin| origin.source == OWN_ADDRESS) {
        let socket = link.stream().socket();
        origin.source = socket.local_addr()?;
        origin.destination = socket.peer_addr()?;
    }
    settle_ceiling(&mut hello, claim, terms.wave_position, route);
    exchange_frames(link, hello.into()).await
}

/// Greets on a spare connection if there is one. One that has ended says nothing of its server, which is dialled anew.
async fn greet_forwarder(
    claim: &mut Claim,
    mut hello: Hello,
    Terms { wave_position, early }: Terms,
    route: &Route,
    spares: &Spares,
) -> Exchange {
    let early = early.as_deref();
    let link = match spares.take(&claim.server).await {
        Some(spare) => {
            claim.is_accepted = true;
            settle_ceiling(&mut hello, claim, wave_position, route);
            match stream_hello::exchange(spare, hello.clone(), &claim.server, spares, early).await {
                Ok((_, Frame::Goodbye { .. })) | Err(_)
                    if !early.is_some_and(EarlyData::is_out) => {}
                outcome => return outcome,
            }
            claim.is_accepted = false;
            route.connect(&claim.server, &mut claim.is_accepted, Peer::Zklb).await?
        }
        None => {
            let link = route.connect(&claim.server, &mut claim.is_accepted, Peer::Zklb).await?;
            settle_ceiling(&mut hello, claim, wave_position, route);
            link
        }
    };
    stream_hello::exchange(link, hello, &claim.server, spares, early).await
}

/// Gives `hello` the ceiling that applies now that it is about to be written.
fn settle_ceiling(
    hello: &mut Hello,
    claim: &mut Claim,
    wave_position: Option<WavePosition>,
    route: &Route,
) {
    let is_probe = hello.ask == Ask::COUNT;
    let (Ask::Session { ceiling } | Ask::Seat { ceiling }) = &mut hello.ask;
    let times = *route.times.lock();
    *ceiling = claim.greet(|server, roster| {
        // A server knows a probe by its exact ceiling.
        let beyond_count = if is_probe { 0.0 } else { roster.load_beyond_count(server) };
        wave_position.map_or(*ceiling, |it| it.ceiling(*ceiling, server, roster, times))
            - beyond_count
    });
}

/// Connects to a plain server, and makes up the answer that a framed server would give: a connection that opens is a
/// welcome, and a probe that succeeds is a refusal of its ceiling.
async fn dial_plain(
    mut claim: Claim,
    options @ LinkOptions { is_probe, .. }: LinkOptions,
    origin: Option<Origin>,
    route: &Route,
) -> Answer {
    if claim.kind == DialKind::PlainButFull && !is_probe {
        return Answer::Full;
    }
    let began = Instant::now();
    let opening = async {
        if is_probe && route.tls.is_none() {
            return Ok(zklb_net::connect_with(&claim.server, sys::half_open)
                .await
                .map(|()| None)?);
        }
        route.connect(&claim.server, &mut claim.is_accepted, Peer::Plain(origin)).await.map(Some)
    };
    let link = match within_limit(options, opening).await {
        Ok(link) => link.filter(|_| !is_probe),
        Err(error) => return failure(&claim, error),
    };
    claim.connected(began, link.is_some());
    link.map_or(Answer::AboveCeiling, |link| {
        Answer::Welcome(Placed {
            link,
            claim,
            max_payload: 0,
            capabilities: Capabilities::default(),
        })
    })
}

impl Seat {
    /// Turns the seat into a session, by sending any credentials and the session's state.
    pub(crate) async fn keep(
        self,
        identity: SessionIdentity,
        metrics: &Metrics,
    ) -> Result<Placed, ConnectError> {
        let Self { mut link, claim, options, .. } = self;
        if let Some(source) = identity.credentials {
            let credentials = source.for_sending_on(link.stream())?;
            link.queue(Frame::Credentials(credentials));
        }
        let server = claim.server.clone();
        let keep = Frame::Keep { state: identity.state };
        let answer = match within_limit(options, exchange_frames(link, keep)).await {
            // The server has only just granted the seat, so it is the application's login that is slow. This must
            // not count towards the breaker, which would move healthy sessions and make them all log in again.
            Err(silence @ LinkError::Silent(_)) => {
                claim.roster.lock().avoid(&server, Instant::now().into());
                Answer::Refused(Reason::Other, format!("it gave a seat, and was then {silence}"))
            }
            outcome => interpret(outcome, claim, options),
        };
        answer.record(metrics);
        let cause = match answer {
            Answer::Welcome(placed) => return Ok(placed),
            Answer::Denied(message) => return Err(ConnectError::Denied(message)),
            Answer::Redirect(owner) => return Err(redirect(owner)),
            Answer::Refused(_, cause) | Answer::Failed(_, cause) | Answer::Unable(cause) => cause,
            _ => "it took its seat back".into(),
        };
        Err(ConnectError::Unavailable { causes: vec![(server, cause)] })
    }
}

/// The error by which a search passes on who owns the session's key. The application sees it only if one owner after
/// another has named a next one.
pub(super) fn redirect(owner: Address) -> ConnectError {
    ConnectError::OwnerUnavailable { owner, cause: "the key keeps moving".into() }
}

pub(super) type Exchange = Result<(Link<Transport>, Frame), LinkError>;

async fn exchange_frames(mut link: Link<Transport>, question: Frame) -> Exchange {
    link.queue(question);
    let answer = link.recv().await?;
    Ok((link, answer))
}

/// Gives up on a dial after three heartbeats, as a session does on its server. The limit is at least long enough to
/// resend a lost SYN, and no longer than a server waits for a hello.
async fn within_limit<T>(
    options: LinkOptions,
    exchange: impl Future<Output = Result<T, LinkError>>,
) -> Result<T, LinkError> {
    let limit = (options.heartbeat * 3).clamp(Duration::from_millis(1500), Duration::from_secs(5));
    timeout(limit, exchange).await.unwrap_or(Err(LinkError::Silent(limit)))
}

fn interpret(outcome: Exchange, mut claim: Claim, options: LinkOptions) -> Answer {
    match outcome {
        Ok((mut link, Frame::Welcome { count, max_payload, capabilities })) => {
            claim.welcomed(count);
            let max_payload = max_payload as usize;
            if options.framed {
                link.open(Role::Client, options.heartbeat, max_payload, options.epoch);
            }
            Answer::Welcome(Placed { link, claim, max_payload, capabilities })
        }
        Ok((link, Frame::Seat { count, .. })) => {
            let load = claim.seated(count);
            Answer::Seat(Seat { link, claim, options, load })
        }
        Ok((_, Frame::Refusal { reason, count, message })) => match reason {
            Reason::AboveCeiling => {
                claim.refused(count);
                Answer::AboveCeiling
            }
            Reason::Full => {
                claim.refused(count);
                claim.roster.lock().full(&claim.server);
                Answer::Full
            }
            // A denial is the client's fault, and does not count against the server.
            Reason::Denied => Answer::Denied(message),
            Reason::Redirect if let Ok(owner) = message.parse() => {
                claim.refused(count);
                Answer::Redirect(owner)
            }
            _ => {
                claim.roster.lock().refused(&claim.server, Instant::now().into());
                Answer::Refused(reason, format!("refused with {message:?}"))
            }
        },
        Ok(_) => failure(&claim, FrameError::Malformed("it is out of place").into()),
        Err(error) => failure(&claim, error),
    }
}

/// Classifies the error of a dial, and records it in the roster.
pub(super) fn failure(claim: &Claim, error: LinkError) -> Answer {
    let mut roster = claim.roster.lock();
    let now = Instant::now().into();
    let failure = match &error {
        LinkError::Io(error) if zklb_net::is_local_fault(error) => {
            // A lack of descriptors or memory affects all servers alike. A lack of a port, a route or a name may
            // affect only this one.
            if !zklb_net::is_shortage(error) {
                roster.avoid(&claim.server, now);
            }
            return Answer::Unable(error.to_string());
        }
        LinkError::Silent(_) if claim.is_accepted => Failure::Frozen,
        _ if claim.is_accepted => Failure::Handshake,
        LinkError::Io(error) => Failure::Connect(KeepaliveTrigger::after(error)),
        _ => Failure::Connect(KeepaliveTrigger::Silent),
    };
    roster.failed(&claim.server, now);
    let cause = match error {
        LinkError::Frame(_) => "it does not speak the zklb protocol".into(),
        other => other.to_string(),
    };
    Answer::Failed(failure, cause)
}
