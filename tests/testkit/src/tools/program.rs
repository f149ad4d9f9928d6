//! Somebody else's server program, on loopback.

use std::ops::{Deref, DerefMut};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::geteuid;
use tempfile::TempDir;
use tokio::net::TcpStream;
use zklb_localzk::free_port;

use crate::system::process::Process;
use crate::wait::eventually;

/// The user and the group that own nothing.
pub const NOBODY: u32 = 65534;

/// A process that listens, with a folder of its own.
pub struct Program {
    /// Its port.
    pub port: u16,
    process: Process,
    _folder: TempDir,
}

impl Program {
    /// Runs `command` in a folder where `config` is the file `config`, and waits until it listens. In
    /// both, `PORT` stands for `port`.
    pub async fn start(port: u16, command: &str, config: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let fill = |text: &str| text.replace("PORT", &port.to_string());
        std::fs::write(folder.path().join("config"), fill(config) + "\n").unwrap();
        let command = fill(command);
        let words = Vec::from_iter(command.split_whitespace());
        Self::spawn_in(folder, port, Command::new(words[0]).args(&words[1..])).await
    }

    /// Runs `command` as it is, and waits until it listens on `port`.
    pub async fn spawn(port: u16, command: &mut Command) -> Self {
        Self::spawn_in(TempDir::new().unwrap(), port, command).await
    }

    async fn spawn_in(folder: TempDir, port: u16, command: &mut Command) -> Self {
        let process = Process::spawn(command.current_dir(&folder));
        let what = format!("{command:?}");
        eventually(&what, async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        Self { port, process, _folder: folder }
    }

    /// Starts Redis.
    pub async fn redis() -> Self {
        Self::redis_on(free_port().unwrap()).await
    }

    /// Starts Redis on `port`.
    pub async fn redis_on(port: u16) -> Self {
        Self::start(
            port,
            "redis-server config",
            "bind 127.0.0.1\nport PORT\ntcp-backlog 4096\nsave \"\"",
        )
        .await
    }

    /// Starts HAProxy with `balance leastconn`. Each server is a port and that of its agent-check, if it has one,
    /// which is asked at `interval`.
    pub async fn agent_checking(servers: &[(u16, Option<u16>)], interval: &str) -> Self {
        let server = |(port, agent): &(u16, Option<u16>)| {
            let check =
                agent.map(|it| format!("agent-check agent-port {it} agent-inter {interval}"));
            format!("\nserver s{port} 127.0.0.1:{port} weight 100 {}", check.unwrap_or_default())
        };
        let config = format!(
            "listen programs
               mode tcp
               bind 127.0.0.1:PORT
               maxconn 4000
               balance leastconn
               timeout connect 5s
               timeout client 1h
               timeout server 1h{}",
            String::from_iter(servers.iter().map(server))
        );
        Self::start(free_port().unwrap(), "/usr/sbin/haproxy -f config", &config).await
    }

    /// Starts Debian's PostgreSQL, which trusts the user `postgres`. Stop it with SIGQUIT, or it leaves a segment of
    /// shared memory behind.
    pub async fn postgres() -> Self {
        let binaries = postgres_folder();
        let port = free_port().unwrap();
        let folder = TempDir::new().unwrap();
        let command = |name, arguments: &str| {
            let mut command = Command::new(binaries.join(name));
            command.args(["-D", "data"]).args(arguments.split(' ')).current_dir(&folder);
            // It refuses to run as root.
            if geteuid().is_root() {
                chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };
        let mut initdb =
            command("initdb", "--no-sync --no-locale --auth=trust --username=postgres");
        assert!(Process::spawn(&mut initdb).exit().await.success());
        let flags = format!("-F -h 127.0.0.1 -p {port} --unix_socket_directories=");
        let process = Process::spawn(&mut command("postgres", &flags));
        process.logs("ready to accept connections").await;
        Self { port, process, _folder: folder }
    }

    /// `host:port`.
    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }
}

/// Where Debian keeps PostgreSQL's commands.
pub(crate) fn postgres_folder() -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let folders = versions.map(|version| version.unwrap().path().join("bin"));
    let newest = folders.filter(|folder| folder.join("initdb").exists()).max();
    newest.expect("PostgreSQL is missing; scripts/test installs it")
}

impl Deref for Program {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Program {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
