//! One ZooKeeper process.

use std::fs::{self, File};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::error::Error;
use crate::install::Install;

/// A small tick allows session timeouts from 400 ms. The default of 60 connections per address
/// would leave the 61st local client with nothing but a timeout. By default ZooKeeper never purges
/// its snapshots and transaction logs.
const SETTINGS: &str = "\
tickTime=200
initLimit=25
syncLimit=10
maxSessionTimeout=60000
maxClientCnxns=0
autopurge.purgeInterval=1
admin.enableServer=false
4lw.commands.whitelist=srvr,ruok,mntr
dataDir=data
";
/// Chosen for a quick start, a small footprint, and no files outside the node's own directory.
const JVM_OPTIONS: [&str; 5] = [
    "-Xmx128m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-Dzookeeper.preAllocSize=1024",
];
const READY_WITHIN: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(50);

/// A serving node's role in its ensemble.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The node leads the ensemble, or runs standalone.
    Leader,
    /// The node follows the leader.
    Follower,
}

/// One node of an [`Ensemble`](crate::Ensemble). Its data outlasts [`Self::kill`].
#[derive(Debug)]
pub struct Node {
    install: Install,
    directory: PathBuf,
    address: SocketAddr,
    process: Option<Child>,
}

impl Node {
    pub(crate) fn create(
        install: Install,
        directory: PathBuf,
        id: usize,
        address: SocketAddr,
        settings: &str,
    ) -> Result<Self, Error> {
        fs::create_dir_all(directory.join("data"))?;
        fs::write(directory.join("data/myid"), id.to_string())?;
        let clients = format!("clientPortAddress={}\nclientPort={}", address.ip(), address.port());
        fs::write(directory.join("zoo.cfg"), format!("{SETTINGS}{clients}\n{settings}"))?;
        Ok(Self { install, directory, address, process: None })
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.address
    }

    /// The port for clients.
    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// The id of its process, unless that has been killed.
    pub fn pid(&self) -> Option<u32> {
        self.process.as_ref().map(Child::id)
    }

    /// Its `dataDir`.
    pub fn data_directory(&self) -> PathBuf {
        self.directory.join("data")
    }

    /// Starts the process, unless it is running.
    pub fn spawn(&mut self) -> Result<(), Error> {
        if self.process.is_some() {
            return Ok(());
        }
        let Install { java, class_path, java_options } = &self.install;
        let log = File::create(self.directory.join("log"))?;
        let process = Command::new(java)
            .args(JVM_OPTIONS)
            .args(java_options)
            .arg("-cp")
            .arg(class_path)
            .args(["org.apache.zookeeper.server.quorum.QuorumPeerMain", "./zoo.cfg"])
            .current_dir(&self.directory)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn();
        self.process = Some(process.map_err(|cause| Error::Java { java: java.clone(), cause })?);
        Ok(())
    }

    /// Ends the process as a crash would.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Waits until the node serves clients, which needs a quorum.
    pub async fn ready(&mut self) -> Result<Mode, Error> {
        let deadline = Instant::now() + READY_WITHIN;
        while Instant::now() < deadline {
            self.check()?;
            if let Some(mode) = self.mode().await {
                return Ok(mode);
            }
            sleep(POLL).await;
        }
        Err(self.failure("did not become ready"))
    }

    /// The node's role, if it serves clients now.
    pub async fn mode(&self) -> Option<Mode> {
        let status = self.ask("srvr").await.ok()?;
        let mode = status.lines().find_map(|line| line.strip_prefix("Mode: "))?;
        Some(if mode == "follower" { Mode::Follower } else { Mode::Leader })
    }

    /// Sends one of the four-letter commands `srvr`, `ruok` and `mntr`, and returns the answer.
    pub async fn ask(&self, command: &str) -> io::Result<String> {
        let exchange = async {
            let mut stream = TcpStream::connect(self.address).await?;
            stream.write_all(command.as_bytes()).await?;
            let mut answer = String::new();
            stream.read_to_string(&mut answer).await?;
            Ok(answer)
        };
        timeout(Duration::from_secs(2), exchange).await?
    }

    /// Fails if the process is not running.
    pub fn check(&mut self) -> Result<(), Error> {
        match self.process.as_mut().map(Child::try_wait) {
            Some(Ok(None)) => Ok(()),
            _ => Err(self.failure("has exited")),
        }
    }

    fn failure(&self, what: &'static str) -> Error {
        let log = fs::read_to_string(self.directory.join("log")).unwrap_or_default();
        let last = log.lines().rfind(|line| !line.is_empty() && !line.starts_with('\t'));
        Error::Failed { port: self.port(), what, log: last.unwrap_or("(empty)").into() }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}
