//! A process with a control socket, and the successors that replace it.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;
use std::{fs, mem};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::product::cluster::Cluster;
use crate::system::process::{Process, binary};
use crate::wait::eventually;

const CONFIG: &str = "agent.toml";

/// An agent, a listener or a server. It derefs to the process that serves now.
pub struct Upgradable<'a> {
    /// The flags of the next successor.
    pub flags: String,
    process: Process,
    cluster: &'a Cluster,
    name: &'static str,
    folder: TempDir,
}

impl<'a> Upgradable<'a> {
    /// Starts the binary `name` with `flags`, and waits until it is ready.
    pub async fn start(cluster: &'a Cluster, name: &'static str, flags: &str) -> Self {
        let first = command(cluster, name, flags);
        Self::start_in(TempDir::new().unwrap(), cluster, name, flags.into(), first).await
    }

    /// Starts an agent whose file has the keys for `cluster` and then `config`, and waits until it is ready.
    pub async fn agent(cluster: &'a Cluster, config: &str) -> Self {
        Self::agent_by(binary("zklb"), cluster, config).await
    }

    /// Like [`Self::agent`], but the first process is run by the command `zklb`. Its successors are of this build.
    pub async fn agent_by(mut zklb: Command, cluster: &'a Cluster, config: &str) -> Self {
        let folder = TempDir::new().unwrap();
        write_config(&folder, cluster, config);
        let flags = format!("agent --config {}", folder.path().join(CONFIG).display());
        zklb.args(flags.split_whitespace());
        Self::start_in(folder, cluster, "zklb", flags, zklb).await
    }

    async fn start_in(
        folder: TempDir,
        cluster: &'a Cluster,
        name: &'static str,
        flags: String,
        mut first: Command,
    ) -> Upgradable<'a> {
        let mut process = Process::spawn(first.arg("--control").arg(control(&folder)));
        is_ready(&mut process).await;
        Self { flags, process, cluster, name, folder }
    }

    /// The path of the control socket.
    pub fn control(&self) -> PathBuf {
        control(&self.folder)
    }

    /// The path of an agent's file.
    pub fn config_path(&self) -> PathBuf {
        self.folder.path().join(CONFIG)
    }

    /// Writes an agent's file anew, as [`agent`](Self::agent) does.
    pub fn configure(&self, config: &str) {
        write_config(&self.folder, self.cluster, config);
    }

    /// Has an agent load `config`. Returns the line that it logs of that, as an error if it has refused.
    pub async fn reload(&self, config: &str) -> Result<String, String> {
        self.configure(config);
        let earlier = self.stderr().len();
        let mut outcome = None;
        self.signal(Signal::HUP);
        eventually("the outcome of a reload", async || {
            outcome = self.stderr()[earlier..].lines().find_map(|line| match line {
                _ if line.contains("keeping the configuration as it was") => Some(Err(line.into())),
                _ => line.contains("reloaded /").then(|| Ok(line.into())),
            });
            outcome.is_some()
        })
        .await;
        outcome.unwrap()
    }

    /// The command for a successor, without its `--control`.
    pub fn command(&self) -> Command {
        command(self.cluster, self.name, &self.flags)
    }

    /// Starts a successor, and does not wait for it.
    pub fn spawn_successor(&self) -> Process {
        Process::spawn(self.command().arg("--control").arg(self.control()))
    }

    /// Waits until a successor has taken over. Returns the old process, which may not have exited.
    pub async fn replace(&mut self) -> Process {
        let mut successor = self.spawn_successor();
        is_ready(&mut successor).await;
        let old = mem::replace(&mut self.process, successor);
        assert!(self.stderr().contains(&format!(" from process {}", old.pid())));
        old
    }

    /// Like [`Self::replace`], and waits until the old process has exited with status 0. Returns how many streams were
    /// taken over.
    pub async fn upgrade(&mut self) -> u32 {
        let mut old = self.replace().await;
        assert!(old.exit().await.success());
        assert!(old.stderr().contains(&format!(" over to process {}", self.pid())));
        let log = self.stderr();
        log.split_once("took over ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    }
}

fn control(folder: &TempDir) -> PathBuf {
    folder.path().join("control")
}

fn command(cluster: &Cluster, name: &str, flags: &str) -> Command {
    if name != "zklb" {
        return cluster.command(name, flags);
    }
    // An agent's settings come from its file alone.
    let mut agent = binary(name);
    agent.args(flags.split_whitespace());
    agent
}

fn write_config(folder: &TempDir, Cluster { zk, session_timeout, .. }: &Cluster, config: &str) {
    let text = format!("zk = {zk:?}\nsession-timeout = {session_timeout:?}\n{config}");
    fs::write(folder.path().join(CONFIG), text).unwrap();
}

async fn is_ready(process: &mut Process) {
    eventually("a process to be ready", async || {
        assert!(process.is_running(), "a process has exited before it was ready");
        process.stderr().contains(" ready\n")
    })
    .await;
}

impl Deref for Upgradable<'_> {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Upgradable<'_> {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

/// A `[[listener]]` for an agent's file. More keys may follow it.
pub fn listener_table(service: &str, port: u16) -> String {
    format!("\n[[listener]]\nservice = {service:?}\nlisten = \"127.0.0.1:{port}\"\n")
}

/// A `[[server]]` that forwards `port` to `program`.
pub fn forwarder_table(service: &str, port: u16, program: u16) -> String {
    format!(
        "\n[[server]]\nservice = {service:?}\nport = {port}\nforward = \"127.0.0.1:{program}\"\n"
    )
}

/// A `[[server]]` that observes `program`.
pub fn observer_table(service: &str, program: u16) -> String {
    format!("\n[[server]]\nservice = {service:?}\nobserve = \"127.0.0.1:{program}\"\n")
}
