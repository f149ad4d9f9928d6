//! One of several hosts on a test's own network.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::system::process::{Process, binary_folder, without_settings};
use crate::tools::program::{NOBODY, postgres_folder};
use crate::wait::eventually;

/// A network namespace with a loopback and a host name of its own, whose `eth0` is on the network of a
/// [`Namespace`](crate::Namespace). When it is dropped, every process on it is killed.
pub struct Host {
    /// Its address on that network.
    pub ip: Ipv4Addr,
    /// Keeps the namespaces alive. It ends with its input, and so with the test.
    holder: Process,
    namespace: PathBuf,
    folder: TempDir,
}

impl Host {
    /// Where commands on every host find the ZooKeeper of [`Namespace::cluster`](crate::Namespace::cluster).
    pub const ZK: &str = "10.0.0.1:2181";

    pub(super) async fn start(ip: Ipv4Addr, bridge: &str) -> Self {
        let name = format!("host-{}", ip.octets()[3]);
        let script = format!("hostname {name} && echo ready && exec cat");
        let holder =
            Process::spawn(Command::new("unshare").args(["--net", "--uts", "sh", "-c", &script]));
        holder.prints("ready").await;
        let pid = holder.pid();
        Process::run(&format!(
            "ip link add name {name} up master {bridge} type veth peer name eth0 netns {pid}"
        ))
        .await;
        let namespace = network_namespace(pid).unwrap();
        let host = Self { ip, holder, namespace, folder: TempDir::new().unwrap() };
        host.run("ip link set lo up && ip link set eth0 up").await;
        host
    }

    /// Gives it its address, and with that its route to the other hosts and to ZooKeeper.
    pub async fn connect(&self) {
        self.run(&format!("ip address add {}/24 dev eth0", self.ip)).await;
    }

    /// The folder in which its commands run.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Wraps `command` so that it runs on this host, with the same arguments and variables.
    pub fn enter(&self, command: &Command) -> Command {
        let mut wrapper = Command::new("nsenter");
        wrapper.args(["--net", "--uts", "--target", &self.holder.pid().to_string(), "--"]);
        wrapper.arg(command.get_program()).args(command.get_args());
        wrapper.current_dir(command.get_current_dir().unwrap_or(self.folder()));
        for (key, value) in command.get_envs() {
            match value {
                Some(value) => wrapper.env(key, value),
                None => wrapper.env_remove(key),
            };
        }
        wrapper
    }

    /// A command that runs `script` in bash on this host, as a user would type it. zklb's commands, its examples and
    /// PostgreSQL's commands are on the `PATH`, and `ZKLB_ZK` is the only setting.
    pub fn shell(&self, script: &str) -> Command {
        let path = format!(
            "{}:{}:/usr/sbin:{}",
            binary_folder().display(),
            postgres_folder().display(),
            std::env::var("PATH").unwrap()
        );
        let mut bash = without_settings(Command::new("bash"));
        self.enter(bash.args(["-ec", script]).env("PATH", path).env("ZKLB_ZK", Self::ZK))
    }

    /// Starts one command line, in place of the shell, so that signals reach the command.
    pub fn spawn(&self, line: &str) -> Process {
        Process::spawn(&mut self.shell(&format!("exec env {line}")))
    }

    /// Like [`Self::spawn`], as a user other than root. PostgreSQL refuses to be root, and mosquitto would change its
    /// user.
    pub fn spawn_unprivileged(&self, line: &str) -> Process {
        self.spawn(&format!("unshare --map-user={NOBODY} --map-group={NOBODY} env {line}"))
    }

    /// Runs `script` to its end. Returns what it printed, or if it failed all of its output.
    pub async fn try_run(&self, script: &str) -> Result<String, String> {
        let mut process = Process::spawn(&mut self.shell(script));
        if process.exit().await.success() {
            Ok(process.stdout())
        } else {
            Err(process.stdout() + &process.stderr())
        }
    }

    /// Runs `script`, which must succeed. Returns what it printed.
    pub async fn run(&self, script: &str) -> String {
        self.try_run(script).await.unwrap_or_else(|output| panic!("{script:?} failed: {output}"))
    }

    /// The addresses on which this host listens for TCP at `port`, such as `10.0.0.5:80` or `*:80`.
    pub async fn listening_on(&self, port: u16) -> Vec<String> {
        let sockets = self.run(&format!("ss -Hltn sport = :{port}")).await;
        sockets.lines().map(|line| line.split_whitespace().nth(3).unwrap().into()).collect()
    }

    /// Waits until something on this host listens at `port`.
    pub async fn listens(&self, port: u16) {
        let what = format!("a listener at port {port} of {}", self.ip);
        eventually(&what, async || !self.listening_on(port).await.is_empty()).await;
    }

    /// Starts Redis with `flags` besides its port, and waits until it listens.
    pub async fn redis(&self, port: u16, flags: &str) -> Process {
        let redis = self.spawn(&format!("redis-server --port {port} --save '' {flags}"));
        redis.prints("Ready to accept connections").await;
        redis
    }

    /// Starts mosquitto on loopback with its stock settings, which admit anybody there. Waits until it listens.
    pub async fn mosquitto(&self, port: u16) -> Process {
        let broker = self.spawn_unprivileged(&format!("mosquitto -p {port}"));
        broker.logs(" running").await;
        broker
    }

    /// Starts PostgreSQL on loopback, where it trusts the user `postgres`. Waits until it serves.
    pub async fn postgres(&self, port: u16) -> Process {
        let initdb = "initdb -D postgres --no-sync --no-locale --auth=trust --username=postgres";
        assert!(self.spawn_unprivileged(initdb).exit().await.success());
        // With these two settings, a server that is killed leaves no file outside its folder.
        let settings = "--unix_socket_directories= --dynamic_shared_memory_type=mmap";
        let server =
            self.spawn_unprivileged(&format!("postgres -D postgres -F -p {port} {settings}"));
        server.logs("ready to accept connections").await;
        server
    }
}

impl Drop for Host {
    /// Kills what the host's commands have left in the background. The holder keeps the namespace meanwhile, so its
    /// name cannot pass to another.
    fn drop(&mut self) {
        for entry in fs::read_dir("/proc").unwrap().flatten() {
            let number = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if let Some(pid) = number.and_then(Pid::from_raw)
                && pid != self.holder.pid()
                && network_namespace(pid).as_ref() == Some(&self.namespace)
            {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
    }
}

fn network_namespace(pid: Pid) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/net")).ok()
}
