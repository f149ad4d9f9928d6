//! `zklb demo`: a real ZooKeeper, three real servers, and a crash.

use std::env;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::time::{sleep, timeout};
use zklb_client::{Address, Client, Service};
use zklb_localzk::{Ensemble, free_port};

use crate::process::signals::interruption;
use crate::process::terminal::say;
use crate::runner::load::{self, Plan};
use crate::runner::options::RequestOptions;

const SERVERS: usize = 3;
const SESSIONS: u32 = 24;
/// Time for a person to take in the bars.
const BEAT: Duration = Duration::from_secs(2);

pub(crate) async fn run() -> anyhow::Result<()> {
    tokio::select! {
        biased;
        () = interruption()? => bail!("interrupted; everything that the demo started is gone"),
        outcome = show() => outcome,
    }
}

async fn show() -> anyhow::Result<()> {
    say("== Starting Apache ZooKeeper")?;
    let ensemble = Ensemble::start(1).await?;
    let zk = ensemble.connect_string();

    say(format_args!("== Starting {SERVERS} times: work-server --zk {zk}"))?;
    let mut servers =
        (0..SERVERS).map(|_| WorkServer::start(&zk)).collect::<Result<Vec<_>, _>>()?;
    let client = Client::new(Service::new(&zk, "work")?);
    until("the servers to register", || client.sessions_by_server().len() == SERVERS).await?;

    say(format_args!("== Opening {SESSIONS} sessions, each sending 20 requests a second"))?;
    let mut story = Ok(());
    let options = RequestOptions { idempotent: true, ..RequestOptions::default() };
    let plan = Plan { sessions: SESSIONS, rate: 20.0, options };
    let summary =
        load::run(&client, plan, async { story = crash(&client, &mut servers).await }).await?;
    story?;
    say(&summary)?;
    ensure!(summary.failed == 0, "{} requests failed", summary.failed);
    client.close().await;
    Ok(say("== Every session resumed and no request failed. Cleaning up")?)
}

async fn crash(client: &Client, servers: &mut Vec<WorkServer>) -> anyhow::Result<()> {
    let held_by = |servers: &[WorkServer]| -> u32 {
        let is_alive =
            |address: &Address| servers.iter().any(|server| server.port == address.port());
        client
            .sessions_by_server()
            .iter()
            .filter(|(address, _)| is_alive(address))
            .map(|(_, n)| n)
            .sum()
    };
    until("the sessions to land", || held_by(servers) == SESSIONS).await?;
    sleep(BEAT).await;

    let victim = servers.remove(0);
    say(format_args!("== kill -9 of the server on port {}", victim.port))?;
    drop(victim);
    until("the sessions to resume", || held_by(servers) == SESSIONS).await?;
    sleep(BEAT).await;
    Ok(())
}

async fn until(what: &str, done: impl Fn() -> bool) -> anyhow::Result<()> {
    let wait = async {
        while !done() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(30), wait)
        .await
        .with_context(|| format!("waited in vain for {what}"))
}

/// Killed when dropped.
struct WorkServer {
    port: u16,
    process: Child,
}

impl WorkServer {
    fn start(zk: &str) -> anyhow::Result<Self> {
        let program = env::current_exe()?.canonicalize()?.with_file_name("work-server");
        let port = free_port()?;
        let process = Command::new(&program)
            .args(["--zk", zk, "--port", &port.to_string(), "--log", "error"])
            // The user's ZKLB_* settings are meant for their own cluster.
            .env_clear()
            .stdin(Stdio::null())
            .spawn()
            .with_context(|| format!("cannot run {}", program.display()))?;
        Ok(Self { port, process })
    }
}

impl Drop for WorkServer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
