//! One session, driven by hand or by a pipe: a line in, its reply out.

use std::io::{self, IsTerminal};
use std::pin::pin;

use anyhow::{bail, ensure};
use tracing::error;
use zklb_client::{Client, ConnectError, Event, Events, Session};
use zklb_log::{info, warn};

use super::lines::{Line, Lines};
use super::never_connected;
use super::options::{Answer, RequestOptions};
use crate::process::terminal::{say, tame};

/// A server's default limit on a request, for a session that loses its first server at once.
const USUAL_LIMIT: usize = 8 << 20;

pub(super) async fn run(
    client: &Client,
    options: &RequestOptions,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let mut stop = pin!(stop);
    let client = &options.key.as_ref().map_or_else(|| client.clone(), |key| client.with_key(key));
    let (session, mut events) = tokio::select! {
        connected = client.connect_with_events() => match connected {
            Ok(connected) => connected,
            Err(error @ (ConnectError::Denied(_) | ConnectError::KeyWithoutHashing)) => {
                return Err(error.into());
            }
            Err(_) => return never_connected(client),
        },
        () = &mut stop => return never_connected(client),
    };
    if let Some(server) = session.server() {
        info!(r#"connected to {server}; each line is a request, and "exit" ends"#);
    }
    let mut unanswered = 0;
    tokio::select! {
        // Pushes that came before a reply are printed before it.
        biased;
        () = stop => {}
        outcome = narrate(&mut events) => {
            outcome?;
            bail!("the session is over, and for any further line {}", session.closed().await);
        }
        outcome = converse(&session, options, &mut unanswered) => outcome?,
    }
    ensure!(unanswered == 0, "{unanswered} of the requests got no reply");
    Ok(())
}

async fn converse(
    session: &Session,
    options: &RequestOptions,
    unanswered: &mut u64,
) -> anyhow::Result<()> {
    let mut lines = Lines::of_stdin();
    let mut known = session.max_payload().unwrap_or(USUAL_LIMIT);
    // Between two servers, the last one's limit holds.
    let mut limit = || {
        known = session.max_payload().unwrap_or(known);
        known
    };
    while let Some(line) = lines.next(&mut limit).await? {
        let line = match line {
            Line::Whole(line) => line,
            Line::TooLong(limit) => {
                error!(
                    "the request did not run: its line is over the server's limit of {limit} bytes"
                );
                *unanswered += 1;
                continue;
            }
        };
        if line.trim_ascii() == b"exit" {
            break;
        }
        *unanswered += 1;
        match options.answer(session.send(options.request(line)).await).await {
            Ok(Answer::Reply(reply)) => show(&reply)?,
            Ok(Answer::Fallback(fallback, cause)) => {
                warn!("falling back: {cause}");
                show(&fallback)?;
            }
            Err(failure) => {
                error!("{failure}");
                continue;
            }
        }
        *unanswered -= 1;
    }
    Ok(())
}

async fn narrate(events: &mut Events) -> anyhow::Result<()> {
    while let Some(event) = events.recv().await {
        match event {
            Event::Push(payload) => show(&payload)?,
            Event::Moved { to, .. } => info!("moved to {to}"),
            Event::Lost { server, cause, .. } => warn!("lost {server}: {cause}"),
            Event::Resumed { to, after, .. } => info!("resumed on {to} after {after:.1?}"),
            _ => {}
        }
    }
    Ok(())
}

/// A pipe gets the bytes as they are. A terminal gets text that cannot steer it.
fn show(payload: &[u8]) -> io::Result<()> {
    if !io::stdout().is_terminal() {
        return io::Write::write_all(&mut io::stdout(), &[payload, b"\n"].concat());
    }
    say(tame(payload, &['\n', '\t']))
}
