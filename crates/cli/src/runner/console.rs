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
use crate::process::terminal::{escape_controls, print_line};

/// A server's default limit on a request, for a session that loses its first server at once.
const DEFAULT_LIMIT: usize = 8 << 20;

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
        outcome = report_events(&mut events) => {
            outcome?;
            bail!("the session is over, and for any further line {}", session.closed().await);
        }
        outcome = send_lines(&session, options, &mut unanswered) => outcome?,
    }
    ensure!(unanswered == 0, "{unanswered} of the requests got no reply");
    Ok(())
}

async fn send_lines(
    session: &Session,
    options: &RequestOptions,
    unanswered: &mut u64,
) -> anyhow::Result<()> {
    let mut lines = Lines::of_stdin();
    let mut known = session.max_payload().unwrap_or(DEFAULT_LIMIT);
    // During a failover the session has no server, so the last server's limit applies.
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
            Ok(Answer::Reply(reply)) => print_payload(&reply)?,
            Ok(Answer::Fallback(fallback, cause)) => {
                warn!("falling back: {cause}");
                print_payload(&fallback)?;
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

async fn report_events(events: &mut Events) -> anyhow::Result<()> {
    while let Some(event) = events.recv().await {
        match event {
            Event::Push(payload) => print_payload(&payload)?,
            Event::Moved { to, .. } => info!("moved to {to}"),
            Event::Lost { server, cause, .. } => warn!("lost {server}: {cause}"),
            Event::Resumed { to, after, .. } => info!("resumed on {to} after {after:.1?}"),
            _ => {}
        }
    }
    Ok(())
}

/// A pipe gets the bytes as they are. A terminal gets them with control characters escaped.
fn print_payload(payload: &[u8]) -> io::Result<()> {
    if !io::stdout().is_terminal() {
        return io::Write::write_all(&mut io::stdout(), &[payload, b"\n"].concat());
    }
    print_line(escape_controls(payload, &['\n', '\t']))
}
