//! A plain TCP program that echoes lines. On SIGTERM it closes its port at once, and is slow to finish its calls.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use zklb_server::stop_signal;

use super::{Spec, end_of_input};
use crate::history::{Event, Recorder};
use crate::members::PROGRAM_DRAIN;

/// The mean time of a call.
const WORK: Duration = Duration::from_millis(250);

pub(super) async fn run(spec: &Spec, history: &Recorder) -> anyhow::Result<()> {
    let terminated = stop_signal()?;
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, spec.address_of(spec.member)?.port)).await?;
    tokio::select! {
        outcome = serve(port, terminated, history) => outcome,
        () = end_of_input() => Ok(()),
    }
}

async fn serve(
    port: TcpListener,
    stop: impl Future<Output = ()>,
    history: &Recorder,
) -> anyhow::Result<()> {
    let mut stop = pin!(stop);
    let mut connections = JoinSet::new();
    let stopping = watch::Sender::new(false);
    loop {
        tokio::select! {
            () = &mut stop => break,
            accepted = port.accept() => {
                connections.spawn(answer(accepted?.0, stopping.subscribe(), history.clone()));
            }
            Some(ended) = connections.join_next() => ended??,
        }
    }
    drop(port);
    stopping.send_replace(true);
    connections.join_all().await.into_iter().collect()
}

/// Answers one call after another, and begins none once the program is `stopping`. A connection that breaks is its
/// client's to record.
async fn answer(
    socket: TcpStream,
    mut stopping: watch::Receiver<bool>,
    history: Recorder,
) -> anyhow::Result<()> {
    let mut socket = BufReader::new(socket);
    loop {
        let mut line = String::new();
        tokio::select! {
            biased;
            _ = stopping.wait_for(|stopping| *stopping) => return Ok(()),
            _ = socket.read_line(&mut line) => {}
        }
        if !line.ends_with('\n') {
            return Ok(());
        }
        history.record(Event::Ran { request: serde_json::from_str(&line)?, term: None })?;
        // Calls of equal length would stay in step, and a stop could then find every connection between two calls.
        let work = WORK.mul_f64(0.5 + fastrand::f64());
        sleep(work).await;
        if *stopping.borrow() {
            sleep(PROGRAM_DRAIN - work).await;
        }
        if socket.write_all(line.as_bytes()).await.is_err() {
            return Ok(());
        }
    }
}
