//! A plain TCP client that keeps the programs busy through the listener.

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::sleep;

use super::{Spec, end_of_input};
use crate::history::{Event, Outcome, Recorder, RequestId};

const AFTER_FAILURE: Duration = Duration::from_millis(100);

pub(super) async fn run(spec: &Spec, history: &Recorder) -> anyhow::Result<()> {
    let over = &AtomicBool::new(false);
    let keep_connected = |_| async move {
        while !over.load(Ordering::Relaxed) {
            connection(spec.listener, history, over).await?;
        }
        anyhow::Ok(())
    };
    let end = async {
        end_of_input().await;
        over.store(true, Ordering::Relaxed);
        Ok(())
    };
    tokio::try_join!(try_join_all((0..spec.member.0.sessions()).map(keep_connected)), end)?;
    Ok(())
}

/// Makes calls for a few seconds, with no pause between them. Streams are never moved, so it is only new
/// connections that fill a program again after its restart.
async fn connection(port: u16, history: &Recorder, over: &AtomicBool) -> anyhow::Result<()> {
    // The listener may still be starting. If it stays away, the snapshot finds the programs idle.
    let Ok(mut socket) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.map(BufReader::new)
    else {
        sleep(AFTER_FAILURE).await;
        return Ok(());
    };
    let id = fastrand::u64(..1 << 48);
    for number in (0..fastrand::u64(6..20)).take_while(|_| !over.load(Ordering::Relaxed)) {
        let request = RequestId(id, number);
        let line = serde_json::to_string(&request)? + "\n";
        history.record(Event::Sent { request, idempotent: false })?;
        let outcome = match call(&mut socket, &line).await {
            Ok(reply) if reply == line => Outcome::Answered,
            Ok(_) => Outcome::Garbled,
            Err(error) => Outcome::MayHaveRun(error.to_string()),
        };
        let has_failed = outcome != Outcome::Answered;
        history.record(Event::Ended { request, outcome })?;
        if has_failed {
            sleep(AFTER_FAILURE).await;
            break;
        }
    }
    Ok(())
}

async fn call(socket: &mut BufReader<TcpStream>, line: &str) -> io::Result<String> {
    socket.write_all(line.as_bytes()).await?;
    let mut reply = String::new();
    match socket.read_line(&mut reply).await? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        _ => Ok(reply),
    }
}
