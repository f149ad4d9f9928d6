//! `zklb demo`: a real ZooKeeper, three real servers, and a crash.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::time::{sleep, timeout};
use zklb_client::{Address, Client, Service};
use zklb_localzk::{Ensemble, free_port};

use crate::process::signals::stop_or_hangup;
use crate::process::terminal::print_line;
use crate::runner::load::{self, Plan};
use crate::runner::options::RequestOptions;

const SERVERS: usize = 3;
const SESSIONS: u32 = 24;
/// A pause in which the viewer can read the bars.
const PAUSE: Duration = Duration::from_secs(2);

pub(crate) async fn run() -> anyhow::Result<()> {
    tokio::select! {
        biased;
        () = stop_or_hangup()? => bail!("interrupted; everything that the demo started is gone"),
        outcome = run_demo() => outcome,
    }
}

async fn run_demo() -> anyhow::Result<()> {
    print_line("== Starting Apache ZooKeeper")?;
    let ensemble = Ensemble::start(1).await?;
    let zk = ensemble.connect_string();

    print_line(format_args!("== Starting {SERVERS} times: work-server --zk {zk}"))?;
    let mut servers =
        (0..SERVERS).map(|_| WorkServer::start(&zk)).collect::<Result<Vec<_>, _>>()?;
    let client = Client::new(Service::new(&zk, "work")?);
    wait_for("the servers to register", || client.sessions_by_server().len() == SERVERS).await?;

    print_line(format_args!("== Opening {SESSIONS} sessions, each sending 20 requests a second"))?;
    let mut crash_outcome = Ok(());
    let options = RequestOptions { idempotent: true, ..RequestOptions::default() };
    let plan = Plan { sessions: SESSIONS, rate: 20.0, options };
    let summary =
        load::run(&client, plan, async { crash_outcome = crash(&client, &mut servers).await })
            .await?;
    crash_outcome?;
    print_line(&summary)?;
    ensure!(summary.failed == 0, "{} requests failed", summary.failed);
    client.close().await;
    Ok(print_line("== Every session resumed and no request failed. Cleaning up")?)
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
    wait_for("the sessions to land", || held_by(servers) == SESSIONS).await?;
    sleep(PAUSE).await;

    let victim = servers.remove(0);
    print_line(format_args!("== kill -9 of the server on port {}", victim.port))?;
    drop(victim);
    wait_for("the sessions to resume", || held_by(servers) == SESSIONS).await?;
    sleep(PAUSE).await;
    Ok(())
}

async fn wait_for(what: &str, done: impl Fn() -> bool) -> anyhow::Result<()> {
    let wait = async {
        while !done() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(30), wait)
        .await
        .with_context(|| format!("timed out waiting for {what}"))
}

/// A child process, which is killed when this is dropped.
struct WorkServer {
    port: u16,
    process: Child,
}

impl WorkServer {
    fn start(zk: &str) -> anyhow::Result<Self> {
        let program = env::current_exe()?;
        let port = free_port()?;
        let process = Command::new(&program)
            .arg0("work-server")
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
