//! Debian's PostgreSQL, as a primary or as a streaming replica.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;
use zklb_localzk::free_port;

use super::PostgresClient;
use crate::system::process::Process;
use crate::tools::program::{NOBODY, postgres_folder};
use crate::wait::{eventually, eventually_eq};

/// With the last two, a server that is killed leaves no file outside its folder.
pub(super) const SETTINGS: [(&str, &str); 6] = [
    ("fsync", "off"),
    ("shared_buffers", "16MB"),
    ("max_wal_size", "64MB"),
    ("wal_keep_size", "64MB"),
    ("unix_socket_directories", ""),
    ("dynamic_shared_memory_type", "mmap"),
];

/// A server on 127.0.0.1 and 127.0.0.2, which trusts the user `postgres`.
pub struct Postgres {
    /// Its port.
    pub port: u16,
    process: Option<Process>,
    folder: TempDir,
}

/// A command for `program` that runs in `folder`. PostgreSQL refuses to run as root.
pub(super) fn unprivileged(program: impl AsRef<OsStr>, folder: &Path) -> Command {
    let mut command = Command::new(&program);
    if geteuid().is_root() {
        if chown(folder, Some(NOBODY), Some(NOBODY)).is_ok() {
            command.uid(NOBODY).gid(NOBODY);
        } else {
            // A namespace that has no other user can have one inside it.
            command = Command::new("unshare");
            command
                .args([format!("--map-user={NOBODY}"), format!("--map-group={NOBODY}")])
                .arg(program);
        }
    }
    command.current_dir(folder);
    command
}

impl Postgres {
    /// Starts a new cluster.
    pub async fn primary() -> Self {
        let mut server =
            Self::make("initdb", "--no-sync --no-locale -E UTF8 --auth=trust --username=postgres")
                .await;
        server.configure("listen_addresses = '127.0.0.1,127.0.0.2'");
        SETTINGS.iter().for_each(|(name, value)| server.configure(&format!("{name} = '{value}'")));
        server.start().await;
        server
    }

    /// Starts a copy of this server that follows it.
    pub async fn replica(&self) -> Self {
        let flags =
            format!("-h 127.0.0.1 -p {} -U postgres --no-sync --checkpoint=fast -R", self.port);
        let mut server = Self::make("pg_basebackup", &flags).await;
        server.start().await;
        server
    }

    async fn make(tool: &str, flags: &str) -> Self {
        let server =
            Self { port: free_port().unwrap(), process: None, folder: TempDir::new().unwrap() };
        assert!(Process::spawn(server.command(tool).args(flags.split(' '))).exit().await.success());
        server
    }

    fn command(&self, name: &str) -> Command {
        let mut command = unprivileged(postgres_folder().join(name), self.folder.path());
        command.args(["-D", "data"]);
        command
    }

    /// Adds a line to its settings, which it reads when it starts.
    pub fn configure(&self, line: &str) {
        let path = self.folder.path().join("data/postgresql.conf");
        fs::write(&path, fs::read_to_string(&path).unwrap() + line + "\n").unwrap();
    }

    /// Writes a file in its data folder, which only it may read. Returns the path.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        use std::os::unix::fs::{MetadataExt, PermissionsExt};
        let path = self.folder.path().join("data").join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        chown(&path, Some(self.folder.path().metadata().unwrap().uid()), None).unwrap();
        path
    }

    /// Starts it again, and waits until it takes connections.
    pub async fn start(&mut self) {
        let process = Process::spawn(self.command("postgres").args(["-p", &self.port.to_string()]));
        process.logs("is ready to accept").await;
        self.process = Some(process);
    }

    /// Stops it by `signal`: INT is a fast shutdown, and QUIT is as good as a crash.
    pub async fn stop(&mut self, signal: Signal) {
        let mut process = self.process.take().unwrap();
        process.signal(signal);
        process.exit().await;
    }

    /// Runs `sql` on a connection of its own. It must not fail.
    pub async fn run(&self, sql: &str) -> String {
        let answer = PostgresClient::connect(self.port).await.query(sql).await;
        assert!(!answer.contains("ERROR"), "{sql}: {answer}");
        answer
    }

    /// Waits until this replica has all that `primary` has written.
    pub async fn catches_up_with(&self, primary: &Self) {
        let position = primary.run("select pg_current_wal_flush_lsn()").await;
        let question = format!("select pg_last_wal_replay_lsn() >= '{position}'");
        eventually_eq("a replica's replay", "t", async || self.run(&question).await).await;
    }

    /// Makes this replica a primary.
    pub async fn promote(&self) {
        self.run("select pg_promote(false)").await;
        eventually("a promotion", async || self.run("select pg_is_in_recovery()").await == "f")
            .await;
    }
}

/// Only a postmaster that is asked to quit removes its shared memory.
impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            process.stop_within_seconds(Signal::QUIT);
        }
    }
}
