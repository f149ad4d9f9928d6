//! A W3C trace context carried from call to call, with a login, typed calls and one ZooKeeper session for a process
//! that is both a server and a client.
//!
//! ```text
//! cargo run --bin trace -- serve          # as many as you like
//! cargo run --bin trace -- ask sesame     # the servers count down from 3, each calling the next
//! ```
//!
//! The password here is no secret, so it may cross the network in the clear. A real one needs TLS and `with_credentials`.
//!
//! Every line of the count has the same trace id. With OpenTelemetry, its propagator would write and read `traceparent`.
#![allow(clippy::disallowed_macros, reason = "only zklb's own log lines are rate-limited")]

use std::{env, fmt};

use serde::{Deserialize, Serialize};
use tracing::{Instrument, info, info_span};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::prelude::*;
use zklb_client::{CallError, Client, Config, Method, Service};
use zklb_server::{Concurrent, Denied, Failure, Request, Server, Session, Typed, stop_signal};

const PASSWORD: &str = "sesame";

#[derive(Serialize, Deserialize)]
struct CountDown(u8);

impl Method for CountDown {
    type Reply = Vec<u8>;

    fn is_idempotent(&self) -> bool {
        true
    }
}

/// A span's place in a trace.
#[derive(Clone, Copy)]
struct TraceParent {
    trace: u128,
    span: u64,
    flags: u8,
}

impl TraceParent {
    fn root() -> Self {
        Self { trace: fastrand::u128(1..), span: fastrand::u64(1..), flags: 1 }
    }

    fn child(self) -> Self {
        Self { span: fastrand::u64(1..), ..self }
    }

    fn parse(header: &str) -> Option<Self> {
        let ["00", trace, span, flags] = Vec::from_iter(header.split('-'))[..] else { return None };
        let parsed = Self {
            trace: u128::from_str_radix(trace, 16).ok().filter(|id| *id != 0)?,
            span: u64::from_str_radix(span, 16).ok().filter(|id| *id != 0)?,
            flags: u8::from_str_radix(flags, 16).ok()?,
        };
        (parsed.to_string() == header).then_some(parsed)
    }
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace, self.span, self.flags)
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // The libraries' spans, `call` and `request`, are at the debug level. Each is logged as it closes.
    let levels: Targets = "trace=info,zklb_client=debug,zklb_server=debug".parse()?;
    let log = tracing_subscriber::fmt::layer().with_ansi(false).with_span_events(FmtSpan::CLOSE);
    tracing_subscriber::registry().with(log).with(levels).init();

    let zk = env::var("ZKLB_ZK").unwrap_or("127.0.0.1:2181".into());
    let service = Service::on(Config::new(zk.parse()?).shared(), "trace")?;
    match env::args().skip(1).collect::<Vec<_>>().as_slice() {
        [mode] if mode == "serve" => serve(service).await,
        [mode, password] if mode == "ask" => ask(service, password.clone()).await,
        _ => anyhow::bail!("usage: trace serve | trace ask PASSWORD"),
    }
}

async fn call(
    session: &zklb_client::Session,
    from: u8,
    own: TraceParent,
) -> Result<Vec<u8>, CallError> {
    session
        .invoke_with(&CountDown(from), |request| request.metadata("traceparent", &own.to_string()))
        .await
}

async fn count_down(
    client: Client,
    CountDown(from): CountDown,
    request: Request,
) -> Result<Vec<u8>, Failure> {
    // The standard says that a missing or bad header begins a new trace.
    let parent = request.metadata("traceparent").and_then(TraceParent::parse);
    let own = parent.map_or_else(TraceParent::root, TraceParent::child);
    info!(%own, "counting {from}");
    if from == 0 {
        return Ok(vec![0]);
    }
    // If our caller gives up, our own call is dropped, and so the next server's is cancelled in turn.
    let next = client.connect().await?;
    let rest = request.unless_cancelled(call(&next, from - 1, own)).await??;
    Ok([vec![from], rest].concat())
}

async fn serve(service: Service) -> anyhow::Result<()> {
    let server = Server::builder().register(service.clone()).stateless(true).bind(0).await?;
    let client = Client::new(service).with_cleartext_credentials(|| PASSWORD);
    let log_in = move |session: Session| {
        let client = client.clone();
        async move {
            if session.credentials().is_none_or(|password| password != PASSWORD) {
                return Err(Denied::because("wrong password").into());
            }
            let handler =
                Typed::new(move |method, request| count_down(client.clone(), method, request));
            Ok(Concurrent::new(handler, 16))
        }
    };
    server.serve_with(log_in, stop_signal()?).await;
    Ok(())
}

async fn ask(service: Service, password: String) -> anyhow::Result<()> {
    let client = Client::new(service).with_cleartext_credentials(move || password.clone());
    let session = client.connect().await?;
    let own = TraceParent::root();
    let counted = call(&session, 3, own).instrument(info_span!("ask")).await?;
    info!(%own, "counted {counted:?}");
    Ok(())
}
