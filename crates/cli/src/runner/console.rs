//! One session, driven by hand or by a pipe: a line in, its reply out.

use std::io::{self, BufRead, IsTerminal, Read};
use std::pin::pin;
use std::thread;

use anyhow::ensure;
use tokio::sync::mpsc;
use tracing::error;
use zklb_client::{Client, Event, Events, Session};
use zklb_log::{info, warn};

use super::never_connected;
use super::options::{Answer, RequestOptions};
use crate::process::terminal::{say, tame};

/// No server takes more in one request.
const MAX_LINE: u64 = 1 << 30;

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
        outcome = narrate(&mut events) => outcome?,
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
    let mut lines = read_lines();
    while let Some(line) = lines.recv().await.transpose()? {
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

/// Reads on a thread of its own, because a read of stdin cannot be cancelled.
fn read_lines() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, lines) = mpsc::channel(1);
    let next_line = || {
        let mut line = Vec::new();
        match io::stdin().lock().take(MAX_LINE).read_until(b'\n', &mut line)? as u64 {
            0 => return Ok(None),
            MAX_LINE => return Err(io::Error::other("a line of the input is over 1 GiB")),
            _ => {}
        }
        line.pop_if(|byte| *byte == b'\n');
        line.pop_if(|byte| *byte == b'\r');
        Ok(Some(line))
    };
    thread::spawn(move || {
        while let Some(line) = next_line().transpose()
            && sender.blocking_send(line).is_ok()
        {}
    });
    lines
}
